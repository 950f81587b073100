"""python -m ling_jax.search"""

from ling_jax.cli.app import run_command
from ling_jax.cli.search import search

if __name__ == "__main__":
    run_command(search)
