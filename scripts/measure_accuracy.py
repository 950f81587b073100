"""Prints each backend's error against the golden data.

python scripts/measure_accuracy.py xla pallas ascend
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import typer

from ling_jax import LLM, kernels

DATA = Path(__file__).parent.parent / "tests" / "data"


def model_errors(name: str, backend: str) -> str:
    expected = np.load(DATA / name / "expected.npz")
    ids, exact = expected["input_ids"], LLM(DATA / name, backend, "float32")
    text = f"float32 largest {abs(exact.logits(ids) - expected['logits']).max():.1e}"
    if "mtp_logits" in expected:
        text += f", MTP {abs(exact.mtp_logits(ids) - expected['mtp_logits']).max():.1e}"
    rounded = LLM(DATA / name, backend, "bfloat16").logits(ids)
    return f"{text}; bfloat16 mean {abs(rounded - expected['logits']).mean():.3f}"


def kda_errors(case: str, backend: str) -> str:
    arrays = np.load(DATA / "kda.npz")
    names = "q k v g beta initial_state o final_state".split()
    q, k, v, g, beta, initial, *expected = (arrays[f"{case}.{name}"][None] for name in names)

    def differences(dtype: type) -> list[np.ndarray]:
        operands = q.astype(dtype), k.astype(dtype), v.astype(dtype)
        results = kernels.kda(*operands, g, beta, initial, backend=backend)
        return [np.asarray(x, np.float32) - y for x, y in zip(results, expected, strict=True)]

    output, state = (abs(x).max() for x in differences(np.float32))
    pairs = zip(differences(jnp.bfloat16), expected, strict=True)
    relative = max(np.linalg.norm(x) / np.linalg.norm(y) for x, y in pairs)
    return f"float32 output {output:.1e}, state {state:.1e}; bfloat16 relative {relative:.1e}"


def main(backends: list[str]) -> None:
    for backend in backends:
        for name in ("flash-shaped", "tiny-shaped"):
            print(f"{backend:7}{name:14}{model_errors(name, backend)}", flush=True)
        for case in ("len1", "len63", "len200", "decay_floor", "repeated_keys"):
            print(f"{backend:7}{case:14}{kda_errors(case, backend)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
