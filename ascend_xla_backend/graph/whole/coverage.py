"""`ascend.coverage`: all that a function holds that cannot be compiled, found in one pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ascend_xla_backend.chip import ChipLike
from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.graph.whole.dataflow import Dataflow, Kernel, Op, Origin, Plain, all_ops
from ascend_xla_backend.graph.whole.flatten import Flattener, Shared, new_value
from ascend_xla_backend.graph.whole.jitted import Jitted, jit
from ascend_xla_backend.graph.whole.kernels import KernelCompiler
from ascend_xla_backend.graph.whole.regions import Region, is_scalar
from ascend_xla_backend.graph.whole.tile import all_regions
from ascend_xla_backend.jax_internals import source_of, type_of
from ascend_xla_backend.jax_types import Function, PyTree
from ascend_xla_backend.jaxprs import equations, inputs_of
from ascend_xla_backend.kernel.frontend.interpreter import has_rule


@dataclass(frozen=True)
class Gap:
    """A primitive that cannot be compiled where one line of the user's code uses it.

    Attributes:
        count: How many times the traced function holds it there.
        reason: What compiling it says, with the fix.
    """

    primitive: str
    count: int
    source: Source | None
    reason: str

    def __str__(self) -> str:
        where = f"{self.source}: " if self.source else ""
        return f"{where}{self.primitive} x{self.count}: {self.reason}"


_Found = tuple[str, Source | None, str]  # a gap without its count


def coverage(
    function: Function, *arguments: PyTree, target: ChipLike | None = None, **keywords: PyTree
) -> list[Gap]:
    """Lists all that stops `jit` from compiling a function for these arguments, commonest first.

    The list is empty if nothing does. Nothing runs, so an argument may be a `jax.ShapeDtypeStruct`.
    """
    jitted = function if isinstance(function, Jitted) else jit(function, target=target)
    rank_function, chip = jitted.rank_function(*arguments, **keywords)
    counts = Counter[tuple[str, Source | None]]()
    reasons = {}
    for primitive, source, reason in _Survey(KernelCompiler(chip)).gaps(rank_function.dataflow):
        counts[primitive, source] += 1
        reasons[primitive, source] = reason
    return [
        Gap(name, n, source, reasons[name, source]) for (name, source), n in counts.most_common()
    ]


class _Survey:
    """Compiles each distinct region and kernel, and takes apart those that fail."""

    def __init__(self, kernels: KernelCompiler) -> None:
        self._kernels = kernels
        self._known: dict[str, list[_Found]] = {}

    def gaps(self, dataflow: Dataflow) -> Iterator[_Found]:
        seen: set[Op] = set()  # a cheap operation is repeated in each region that uses it
        for region in all_regions(dataflow):
            if failures := self._try_region(region):
                ops = [op for op in region.ops if op not in seen]
                seen.update(ops)
                yield from [gap for op in ops for gap in self._of_plain(op)] or failures
        for op in all_ops(dataflow):
            if isinstance(op, Kernel):
                yield from self._of_kernel(op)

    def _remembered(self, key: str, find: Callable[[], list[_Found]]) -> list[_Found]:
        if key not in self._known:
            self._known[key] = find()
        return self._known[key]

    def _try_region(self, region: Region) -> list[_Found]:
        """Returns the first error in compiling a region, if there is one."""

        def attempt() -> list[_Found]:
            try:
                flattener = Flattener(Shared())
                results = flattener.inline(self._kernels.generate(region), region.inputs, Origin())
                for op in all_ops(flattener.finish(region.inputs, results)):
                    if isinstance(op, Kernel):
                        self._kernels.program(op)
            except AscendError as error:
                last = region.ops[-1]
                return [(last.name, error.source or last.origin.source, error.message)]
            return []

        return self._remembered(self._kernels.region_key(region), attempt)

    def _of_plain(self, op: Plain) -> list[_Found]:
        inputs = tuple(x for x in dict.fromkeys(op.operands) if not is_scalar(x))
        failures = self._try_region(Region(inputs, (op,), op.results))
        if failures and op.name == "scan":
            body = op.equation.params["jaxpr"]
            arguments = [new_value(type_of(x)) for x in inputs_of(body)]
            flattener = Flattener(Shared())
            results = flattener.inline(body, arguments, op.origin)
            return list(self.gaps(flattener.finish(arguments, results))) or failures
        return failures

    def _of_kernel(self, op: Kernel) -> list[_Found]:
        return self._remembered(self._kernels.kernel_key(op), partial(self._try_kernel, op))

    def _try_kernel(self, op: Kernel) -> list[_Found]:
        """The compiler stops at its first error, so this looks for all that have no rule."""
        try:
            self._kernels.program(op)
        except AscendError as error:
            inner = (x for x, _ in equations(op.equation.params["jaxpr"]))
            reason = "a kernel cannot use it. Add a rule with `register_rule`."
            unknown = (x for x in inner if not has_rule(x.primitive.name))
            found: list[_Found] = [(x.primitive.name, source_of(x), reason) for x in unknown]
            return found or [("pallas_call", error.source or op.origin.source, error.message)]
        return []
