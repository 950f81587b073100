"""python -m ling_jax.tune"""

from ling_jax.cli.app import run_command
from ling_jax.cli.tune import tune

if __name__ == "__main__":
    run_command(tune)
