"""Counts a kernel's own arithmetic, for its roofline: one pass for each primitive that it names.

The counts are emitted among the kernel's operations, so that they share its loops and branches,
and are then separated from them.
"""

from collections import Counter
from dataclasses import replace
from math import prod

from jax.extend.core import JaxprEqn

from ascend_xla_backend.jax_internals import type_of
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.dead_code import remove_dead_code
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Op
from ascend_xla_backend.program.control import BasicBlock, Body, For, Let, map_basic_blocks
from ascend_xla_backend.program.dtypes import ceil_div
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import CUBE_CYCLES, FRACTAL_BYTES, VECTOR_CYCLES
from ascend_xla_backend.program.scalars import AffineExpr, name_of

_VECTOR_BYTES_A_CYCLE = 256
_SUMS = (CUBE_CYCLES, VECTOR_CYCLES)


def count_arithmetic(builder: Builder, equation: JaxprEqn) -> None:
    """Emits the count for an equation that computes on arrays."""
    arrays = [type_of(atom) for atom in (*equation.invars, *equation.outvars)]
    if equation.primitive.name == "dot_general":
        left, _, result = arrays
        (summed, _), _ = equation.params["dimension_numbers"]
        depth_bytes = prod(left.shape[axis] for axis in summed) * left.dtype.itemsize
        passes = 2 if left.dtype.itemsize == 4 else 1
        cycles = result.size * depth_bytes * passes // (16 * FRACTAL_BYTES)
        builder.assign(CUBE_CYCLES, CUBE_CYCLES + cycles)
    elif any(array.shape for array in arrays):
        largest = max(array.size * array.dtype.itemsize for array in arrays)
        builder.assign(VECTOR_CYCLES, VECTOR_CYCLES + ceil_div(largest, _VECTOR_BYTES_A_CYCLE))


def separate_arithmetic(kernel: TileKernel) -> TileKernel:
    """Moves the counts out of a kernel's body, and into its interface."""
    counts = map_basic_blocks(kernel.body, _only_scalars)
    for axis in reversed(kernel.parallel):
        counts = (For(axis.variable, 0, axis.extent, 1, counts),)
    zeros = (Let(total, "copy", (0,)) for total in _SUMS)
    prologue = (replace(let, source=None) for let in kernel.prologue)
    arithmetic = remove_dead_code((*zeros, *prologue, *counts), map(name_of, _SUMS))
    body = map_basic_blocks(kernel.body, lambda block: tuple(x for x in block if not _is_count(x)))
    return replace(kernel, interface=replace(kernel.interface, arithmetic=arithmetic), body=body)


def _is_count(statement: Let | Op) -> bool:
    return isinstance(statement, Let) and statement.target in _SUMS


def _only_scalars(block: BasicBlock[Op]) -> Body:
    """A block's scalar code, and then its counts, added up. What tiles decide is left unset."""
    lets = []
    cycles = Counter[AffineExpr]()
    for statement in block:
        if not isinstance(statement, Let):
            continue
        first = statement.operands[0]
        if _is_count(statement):
            assert isinstance(first, AffineExpr)
            cycles[replace(first, constant=0)] += first.constant
        elif not isinstance(first, Window) or first.tensor.role == "input":
            lets.append(replace(statement, source=None))
    return (*lets, *(Let(total, "copy", (total + count,)) for total, count in cycles.items()))
