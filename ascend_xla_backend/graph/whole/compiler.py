"""Runs the stages in order, from a function's jaxpr to its Executable."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

from jax.extend.core import ClosedJaxpr

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.merging.schedule import merge_launches
from ascend_xla_backend.graph.whole import cache, spmd
from ascend_xla_backend.graph.whole.arena import place_temporaries
from ascend_xla_backend.graph.whole.bufferise import Bufferiser
from ascend_xla_backend.graph.whole.dataflow import Dataflow, Kernel, Origin, Value, all_ops
from ascend_xla_backend.graph.whole.fingerprint import dataflow_key, digest
from ascend_xla_backend.graph.whole.flatten import Flattener, Part, Shared, new_value
from ascend_xla_backend.graph.whole.kernels import KernelCompiler
from ascend_xla_backend.graph.whole.tile import all_regions, first_untiled, tile
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.executable_parser import parse_executable
from ascend_xla_backend.runtime.arrays import Placement

MAX_ROUNDS = 8
MAX_SAVED_CONSTANT_BYTES = 2**24

# It is told what is being done, how many of its items are finished, and how many there are.
Progress = Callable[[str, int, int], None]
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class RankFunction:
    """What one rank computes, and how the ranks divide the arguments and the results."""

    dataflow: Dataflow
    shared: Shared
    arguments: tuple[Placement, ...]
    results: tuple[Placement, ...]


def flatten(closed: ClosedJaxpr) -> RankFunction:
    """Returns one rank's part of a function.

    A rank is given only its part of an argument that goes straight into a shard_map.
    """
    mesh = spmd.mesh_of(closed)
    everywhere = Placement.of(mesh)
    arguments = [new_value(aval) for aval in closed.in_avals]
    divisible = set(arguments)
    while True:
        shared = Shared(mesh, divisible)
        flattener = Flattener(shared)
        results = flattener.inline(closed, arguments, Origin())
        taken, given = (
            [shared.parts.get(x, Part(x, everywhere)) for x in values]
            for values in (arguments, results)
        )
        dataflow = flattener.finish([x.value for x in taken], [x.value for x in given])
        used: set[Value] = {x for op in dataflow.ops for x in op.operands}
        needed_whole = divisible & shared.parts.keys() & {*used, *dataflow.results}
        if not needed_whole:
            placements = (tuple(x.placement for x in parts) for parts in (taken, given))
            return RankFunction(dataflow, shared, *placements)
        divisible -= needed_whole


def compile_function(
    function: RankFunction, name: str, chip: Chip, donated: Set[int], progress: Progress | None
) -> Executable:
    """Returns a function's Executable, from the disk if it has been compiled before."""
    kernels = KernelCompiler(chip)
    mesh = function.shared.mesh
    ranks = mesh.size if mesh else 1
    key = digest([kernels.key, name, ranks, sorted(donated), dataflow_key(function.dataflow)])
    if saved := cache.load(key, parse_executable):
        return saved

    def do_distinct(
        activity: str,
        items: Iterable[_Item],
        key_of: Callable[[_Item], str],
        do: Callable[[_Item], object],
    ) -> None:
        distinct = {key_of(item): item for item in items}
        for finished, item in enumerate(distinct.values()):
            if progress:
                progress(activity, finished, len(distinct))
            do(item)

    dataflow = function.dataflow
    for rounds in count():  # a loop that the tiler makes has plain operations of its own
        if not (left := first_untiled(dataflow)):
            break
        if rounds == MAX_ROUNDS:
            problem = f"`{left.name}` cannot be made into a kernel."
            raise AscendError(problem, left.origin.source, fix="Write it with other primitives.")
        do_distinct(
            "Generating kernels", all_regions(dataflow), kernels.region_key, kernels.generate
        )
        dataflow = tile(dataflow, function.shared, kernels.generate)
    calls = (op for op in all_ops(dataflow) if isinstance(op, Kernel))
    do_distinct("Compiling kernels", calls, kernels.kernel_key, kernels.program)

    arguments, results, steps = Bufferiser(kernels.program, kernels.copier).function(
        dataflow, donated
    )
    written = [kernels.program(op) for op in all_ops(function.dataflow) if isinstance(op, Kernel)]
    steps = place_temporaries(merge_launches(steps, written))
    executable = Executable(name, chip, ranks, arguments, results, steps)
    if sum(x.size for x in executable.buffers if x.role == "constant") <= MAX_SAVED_CONSTANT_BYTES:
        cache.save(key, executable)
    return executable
