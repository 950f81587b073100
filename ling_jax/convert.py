"""python -m ling_jax.convert"""

from ling_jax.cli.app import run_command
from ling_jax.cli.convert import convert

if __name__ == "__main__":
    run_command(convert)
