"""python -m ling_jax.plan"""

from ling_jax.cli.app import run_command
from ling_jax.cli.plan import plan

if __name__ == "__main__":
    run_command(plan)
