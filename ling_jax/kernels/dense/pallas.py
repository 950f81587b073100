"""The dense matmul kernel, and the product of two blocks, which the experts' kernels share.

Inside a kernel, a `Weight` or an `Int8Rows` holds refs in the place of its arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense.operands import Int8Rows, Operand
from ling_jax.kernels.dense.pallas_dequantise import dequantise_block
from ling_jax.kernels.dense.schedule import MatmulSchedule
from ling_jax.kernels.pallas import Ref, dot
from ling_jax.kernels.weight import InputQuantisation, Weight, from_storage, values_in_element

IndexMap = Callable[..., tuple[Array | int, ...]]


@dataclass(frozen=True)
class Blocking:
    """The part of a product that one grid step takes, and the number of steps along its depth."""

    rows: int
    columns: int
    depth: int
    steps: int
    backend: Backend

    @classmethod
    def of(
        cls, tokens: int, weights: Sequence[Weight], schedule: MatmulSchedule, backend: Backend
    ) -> "Blocking":
        """Fits a schedule to matrices of one shape."""
        *_, outputs, inputs = weights[0].shape
        is_plain = all(weight.is_plain for weight in weights)
        depth = schedule.step_depth(inputs) if is_plain else inputs
        rows = min(schedule.rows, tokens)
        return cls(rows, min(schedule.columns, outputs), depth, inputs // depth, backend)

    @staticmethod
    def arranged(weight: Weight) -> Weight:
        """Returns a weight as a kernel takes it: what W8A8 has for each output lies in a row."""
        if weight.format != "w8a8":
            return weight
        scales, row_sums = jax.tree.map(
            lambda column: column.reshape(*column.shape[:-2], 1, -1),
            (weight.scales, weight.inputs.row_sums),
        )
        return replace(weight, scales=scales, inputs=InputQuantisation(row_sums=row_sums))

    def input_specs(self, x: Operand, index_map: IndexMap) -> Operand:
        """Returns the blocks of an operand. Leading axes are squeezed."""

        def spec(array: Array) -> pl.BlockSpec:
            squeezed = [None] * (array.ndim - 2)
            return pl.BlockSpec((*squeezed, self.rows, min(self.depth, array.shape[-1])), index_map)

        specs: Operand = jax.tree.map(spec, x)
        return specs

    def weight_specs(self, weight: Weight, index_map: IndexMap) -> Weight:
        """Returns the blocks of an arranged weight. The map gives (expert,) column and step."""
        squeezed = [None] * (weight.data.ndim - 2)

        def by_column(*grid: Array) -> tuple[Array | int, ...]:
            *expert, column, _ = index_map(*grid)
            return *expert, 0, column

        def whole(*grid: Array) -> tuple[Array | int, ...]:
            return *index_map(*grid)[:-2], 0, 0

        def spec(array: Array) -> pl.BlockSpec:
            if weight.format == "w8a8":
                return pl.BlockSpec((*squeezed, 1, self.columns), by_column)
            if weight.block[0] == 1:
                return pl.BlockSpec((*squeezed, self.columns, array.shape[-1]), index_map)
            return pl.BlockSpec((*squeezed, *array.shape[-2:]), whole)

        width = self.depth // values_in_element(weight.format)
        data = pl.BlockSpec((*squeezed, self.columns, width), index_map)
        specs: Weight = jax.tree.map(spec, replace(weight, data=None))
        return replace(specs, data=data)

    def accumulate(
        self, total_ref: Ref, x: Operand, weight: Weight, column: Array, step: Array
    ) -> None:
        """Adds one step's x @ weight.T to a float32 total."""
        product = self._product(x, weight, column)
        if self.steps == 1:
            total_ref[...] = product
            return

        @pl.when(step == 0)
        def begin() -> None:
            total_ref[...] = product

        @pl.when(step > 0)
        def add() -> None:
            total_ref[...] += product

    def _product(self, x: Operand, weight: Weight, column: Array) -> Array:
        if isinstance(x, Int8Rows):
            return _int8_product(x, weight)
        if weight.is_plain:
            return dot(x[...], from_storage(weight.data[...]), x.dtype, contracted=(1, 1))

        def through(values_ref: Ref) -> Array:
            dequantise_block(values_ref, weight, column * self.columns, self.backend)
            return dot(x[...], values_ref[...], x.dtype, contracted=(1, 1))

        product: Array = pl.run_scoped(through, pltpu.VMEM((self.columns, self.depth), x.dtype))
        return product


def _int8_product(x: Int8Rows, weight: Weight) -> Array:
    matrix = lax.bitcast_convert_type(weight.data[...], jnp.int8)
    along_rows = ((1,), (1,)), ((), ())
    sums = lax.dot_general(x.values[...], matrix, along_rows, preferred_element_type=jnp.int32)
    if x.zero_point is not None:
        sums -= x.zero_point[...] * weight.inputs.row_sums[...]
    return sums.astype(jnp.float32) * weight.scales[...] * x.scale[...]


def _matmul(x: Operand, weight: Weight, y_ref: Ref, *, blocking: Blocking) -> None:
    blocking.accumulate(y_ref, x, weight, pl.program_id(0), pl.program_id(2))


def _matmul_and_round(
    x: Operand, weight: Weight, y_ref: Ref, total_ref: Ref, *, blocking: Blocking
) -> None:
    _matmul(x, weight, total_ref, blocking=blocking)

    @pl.when(pl.program_id(2) == blocking.steps - 1)
    def round_total() -> None:
        y_ref[...] = total_ref[...].astype(y_ref.dtype)


def project(
    x: Operand,
    weight: Weight,
    schedule: MatmulSchedule,
    backend: Backend,
    interpret: bool,
    result: DTypeLike = jnp.float32,
) -> Array:
    """Multiplies [tokens, in] by [out, in] transposed. It sums in float32, and gives `result`."""
    tokens = len(x.values if isinstance(x, Int8Rows) else x)
    outputs = weight.shape[0]
    blocking = Blocking.of(tokens, [weight], schedule, backend)
    block = blocking.rows, blocking.columns
    weight = blocking.arranged(weight)
    is_rounded = result != jnp.float32
    return pl.pallas_call(
        partial(_matmul_and_round if is_rounded else _matmul, blocking=blocking),
        out_shape=jax.ShapeDtypeStruct((tokens, outputs), result),
        grid=(pl.cdiv(outputs, blocking.columns), pl.cdiv(tokens, blocking.rows), blocking.steps),
        in_specs=[
            blocking.input_specs(x, lambda column, row, step: (row, step)),
            blocking.weight_specs(weight, lambda column, row, step: (column, step)),
        ],
        out_specs=pl.BlockSpec(block, lambda column, row, step: (row, column)),
        scratch_shapes=[pltpu.VMEM(block, jnp.float32)] * is_rounded,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="matmul",
    )(x, weight)
