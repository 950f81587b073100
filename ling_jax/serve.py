"""python -m ling_jax.serve"""

from ling_jax.cli.app import run_command
from ling_jax.cli.serve import serve

if __name__ == "__main__":
    run_command(serve)
