"""Generates and compiles a function's kernels for one chip, each distinct one once."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import ClosedJaxpr

from ascend_xla_backend.calls import trace_calls
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.plan import make_plan
from ascend_xla_backend.graph.whole import cache
from ascend_xla_backend.graph.whole.dataflow import Kernel
from ascend_xla_backend.graph.whole.fingerprint import constant_key, digest, ops_key
from ascend_xla_backend.graph.whole.flatten import shape_of
from ascend_xla_backend.graph.whole.regions import Region
from ascend_xla_backend.graph.whole.tile import as_jaxpr
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.kernel.frontend.interpreter import user_rules
from ascend_xla_backend.program.parse import parse_program
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.tuning.store import revision

MAX_REMEMBERED = 1024
COPY_BLOCK_BYTES = 2**15
# JAX's settings that change what a primitive inside a kernel means.
_SETTINGS = ("jax_default_matmul_precision", "jax_enable_x64", "jax_threefry_partitionable")

_T = TypeVar("_T")


class _Recent(Generic[_T]):
    """The values that were most recently used in this process, by key."""

    def __init__(self) -> None:
        self._values: OrderedDict[str, _T] = OrderedDict()

    def get(self, key: str, make: Callable[[], _T]) -> _T:
        value = self._values.pop(key, None) or make()
        self._values[key] = value
        if len(self._values) > MAX_REMEMBERED:
            self._values.popitem(last=False)
        return value


_GENERATED = _Recent[ClosedJaxpr]()
_PROGRAMS = _Recent[Program]()


def current_settings() -> Hashable:
    """Returns the state of this process that changes what a function compiles to."""
    return *(jax.config.values[name] for name in _SETTINGS), *user_rules()


class KernelCompiler:
    """Turns regions into kernels, and kernels into Programs.

    Attributes:
        key: All that they depend on, apart from themselves and the compiler's version.
    """

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._kernel_context = digest([chip, current_settings()])
        self.key = digest([self._kernel_context, revision()])

    def region_key(self, region: Region) -> str:
        return digest([self.key, ops_key(region.inputs, region.ops, region.outputs)])

    def kernel_key(self, kernel: Kernel) -> str:
        pairs = zip(kernel.operands, _compile_time_operands(kernel), strict=True)
        operands = [constant_key(x) if isinstance(y, np.ndarray) else y for x, y in pairs]
        return digest([self._kernel_context, kernel.key, *operands])

    def generate(self, region: Region) -> ClosedJaxpr:
        """Returns a jaxpr of pallas_calls that computes a region."""

        def trace() -> ClosedJaxpr:
            plan = make_plan(as_jaxpr(region), self._chip, None)
            return jax.make_jaxpr(plan.run)(list(map(shape_of, region.inputs)))

        return _GENERATED.get(self.region_key(region), trace)

    def program(self, kernel: Kernel) -> Program:
        def compile() -> Program:
            return compile_call(_compile_time_operands(kernel), kernel.equation.params, self._chip)

        return _program(self.kernel_key(kernel), compile)

    def copier(self, size: int) -> Program:
        """Returns a Program that copies `size` bytes."""
        width = next(n for n in (4, 2, 1) if size % n == 0)
        words = jax.ShapeDtypeStruct((size // width,), np.dtype(f"i{width}"))

        def compile() -> Program:
            [call] = trace_calls(_copy, [words], {}, self._chip)
            return compile_call(*call)

        return _program(digest([self._kernel_context, "copy", size]), compile)


def _program(key: str, compile: Callable[[], Program]) -> Program:
    def load_or_compile() -> Program:
        if not (program := cache.load(key, parse_program)):
            program = compile()
            cache.save(key, program)
        return program

    return _PROGRAMS.get(key, load_or_compile)


def _compile_time_operands(kernel: Kernel) -> list[Shaped]:
    """Returns each operand's type or, for a prefetched scalar that is a constant, its values."""
    mapping = kernel.equation.params["grid_mapping"]
    scalars = mapping.num_dynamic_grid_bounds + mapping.num_index_operands
    return [
        x.constant
        if n < scalars and x.constant is not None and x.dtype == np.int32
        else shape_of(x)
        for n, x in enumerate(kernel.operands)
    ]


def _copy(x: jax.Array) -> jax.Array:
    def copy(source_ref: jax.Ref, target_ref: jax.Ref) -> None:
        target_ref[...] = source_ref[...]

    length = min(x.size, COPY_BLOCK_BYTES // x.dtype.itemsize)
    block = pl.BlockSpec((length,), lambda step: (step,))
    grid = (pl.cdiv(x.size, length),)
    return pl.pallas_call(copy, x, grid=grid, in_specs=[block], out_specs=block, name="copy")(x)
