"""Asks a real language model for ten operators, through ling-jax's own server.

python scripts/try_words.py [--model M] [--no-constrain]

It prints how each build ended, and for those that passed the gates, the formula to be judged.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import typer
from serving_client import running_server

REQUESTS = (
    "Softmax over the rows of a 64 by 128 float32 array",
    "ReLU of a 32 by 64 float32 array",
    "Add two float32 arrays, each 16 by 32",
    "The sum of each row of a 64 by 256 float32 array",
    "Multiply a 32 by 64 float16 matrix by a 64 by 16 one",
    "Square each element of a 128 by 128 float32 array",
    "The sigmoid of a float32 vector of 1024 values",
    "RMS norm over the rows of an 8 by 512 float32 array, with epsilon 1e-6",
    "Transpose a 32 by 64 float32 matrix",
    "SwiGLU: silu(a) times b, both 16 by 128 float32",
)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", constrain: bool = True) -> None:
    with (
        running_server(model, "--max-output-tokens", 300) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        options = ["--endpoint", f"{server.url}/v1", "--json", *["--constrain"] * constrain]
        for number, words in enumerate(REQUESTS):
            out = Path(folder, str(number))
            command = sys.executable, "-m", "ascend_xla_backend", "build", words, "--out", str(out)
            built = subprocess.run([*command, *options], capture_output=True, text=True)
            print(f"## {words}")
            if built.returncode:
                print(f"Refused: {json.loads(built.stdout)['error']}\n", flush=True)
            else:
                report = (out / "package" / "report.md").read_text(encoding="utf-8")
                _, _, computes = report.partition("**Confirm")
                print("**Confirm" + computes.partition("## Accuracy")[0], flush=True)


if __name__ == "__main__":
    typer.run(main)
