"""python -m ling_jax.generate"""

from ling_jax.cli.app import run_command
from ling_jax.cli.generate import generate

if __name__ == "__main__":
    run_command(generate)
