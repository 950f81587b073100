"""Writes a checkpoint of any config's real size, with random weights and no tokenizer.

python scripts/random_checkpoint.py tests/data/config.tiny.json OUT
"""

import sys
from pathlib import Path

import typer

from ling_jax import LingError
from ling_jax.checkpoint.synthetic import write_random_checkpoint
from ling_jax.files import read_json_object


def main(config: Path, out: Path, seed: int = 0) -> None:
    try:
        write_random_checkpoint(read_json_object(config), out, seed)
    except (LingError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    typer.run(main)
