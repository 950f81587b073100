"""python -m ling_jax.coverage"""

from ling_jax.cli.app import run_command
from ling_jax.cli.coverage import coverage

if __name__ == "__main__":
    run_command(coverage)
