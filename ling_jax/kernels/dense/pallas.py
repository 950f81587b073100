"""The dense matmul kernel."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.dense.schedule import MatmulSchedule
from ling_jax.kernels.pallas import Ref, dot
from ling_jax.kernels.weight import from_storage


def accumulate(total_ref: Ref, x_ref: Ref, weight_ref: Ref, step: Array, steps: int) -> None:
    """Adds one step's x @ weight.T to a float32 total."""
    product = dot(x_ref[...], from_storage(weight_ref[...]), x_ref.dtype, contracted=(1, 1))
    if steps == 1:
        total_ref[...] = product
        return

    @pl.when(step == 0)
    def begin() -> None:
        total_ref[...] = product

    @pl.when(step > 0)
    def add() -> None:
        total_ref[...] += product


def project(x: Array, matrix: Array, schedule: MatmulSchedule, interpret: bool) -> Array:
    """Multiplies [tokens, in] by [out, in] transposed, with operands of x's type, into float32."""
    (tokens, channels), outputs = x.shape, matrix.shape[0]
    rows, columns = min(schedule.rows, tokens), min(schedule.columns, outputs)
    depth = schedule.step_depth(channels)

    def kernel(x_ref: Ref, weight_ref: Ref, y_ref: Ref) -> None:
        accumulate(y_ref, x_ref, weight_ref, pl.program_id(2), channels // depth)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((tokens, outputs), jnp.float32),
        grid=(pl.cdiv(outputs, columns), pl.cdiv(tokens, rows), channels // depth),
        in_specs=[
            pl.BlockSpec((rows, depth), lambda column, row, step: (row, step)),
            pl.BlockSpec((columns, depth), lambda column, row, step: (column, step)),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda column, row, step: (row, column)),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="matmul",
    )(x, matrix)
