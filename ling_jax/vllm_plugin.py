"""python -m ling_jax.vllm_plugin"""

from ling_jax.cli.app import run_command
from ling_jax.cli.vllm_plugin import vllm_plugin

if __name__ == "__main__":
    run_command(vllm_plugin)
