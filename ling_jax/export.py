"""python -m ling_jax.export"""

from ling_jax.cli.app import run_command
from ling_jax.cli.export import export

if __name__ == "__main__":
    run_command(export)
