"""Prints the modelled time of the dense matmul kernel in each weight format, on Ascend."""

from functools import partial

import jax
import jax.numpy as jnp

import ascend_xla_backend as ascend
from ling_jax.checkpoint.formats import QUANTISATIONS, W8A8
from ling_jax.checkpoint.stored import DTYPES
from ling_jax.cli.app import run_command
from ling_jax.kernels.dense.api import project
from ling_jax.kernels.weight import Weight, values_in_element

TOKENS = (1, 32, 512, 4096)


def weights(outputs: int, inputs: int) -> dict[str, Weight]:
    """Returns a matrix in each format, as shapes."""
    shaped = jax.ShapeDtypeStruct
    found = {"bfloat16": Weight(shaped((outputs, inputs), jnp.bfloat16), format="bfloat16")}
    for storage in (W8A8, *QUANTISATIONS.values()):
        height, width = storage.block[0], min(storage.block[1], inputs)
        data = shaped((outputs, inputs // values_in_element(storage.format)), jnp.uint8)
        grid = -(-outputs // height), -(-inputs // width)
        scales = shaped(grid, DTYPES[storage.scale_dtypes[0]])
        found[storage.format] = Weight(data, scales, storage.format, block=(height, width))
    return found


def measure(inputs: int = 2560, outputs: int = 768, chip: str = "910B3") -> None:
    """Print microseconds for each number of tokens. W8A8's leave out quantising its inputs."""
    multiply = partial(project, dtype=jnp.dtype(jnp.bfloat16), backend="ascend")
    print(f"{'tokens':9}" + "".join(f"{tokens:9,}" for tokens in TOKENS))
    for name, weight in weights(outputs, inputs).items():
        line = f"{name:9}"
        for tokens in TOKENS:
            x = jax.ShapeDtypeStruct((tokens, inputs), jnp.float32)
            [program] = ascend.compile(multiply, x, weight, target=chip)
            line += f"{ascend.profile(program).time_us:9.1f}"
        print(line, flush=True)


if __name__ == "__main__":
    run_command(measure)
