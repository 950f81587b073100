"""The passes in order, from a pallas_call to its Program. docs/compiler.md follows one through."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ascend_xla_backend.checker.legality import require_legal
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.jax_types import Params, Shaped
from ascend_xla_backend.kernel.frontend.pallas import translate
from ascend_xla_backend.kernel.ir.kernels import KernelIR, MachineKernel, PlacedKernel, TileKernel
from ascend_xla_backend.kernel.ir.verifier import Property, verify
from ascend_xla_backend.kernel.passes.allocate.pinning import allocate_with_pins
from ascend_xla_backend.kernel.passes.allocate.workspace import pack
from ascend_xla_backend.kernel.passes.canonicalise.loop_peeling import peel_loops
from ascend_xla_backend.kernel.passes.canonicalise.matmul_accumulation import accumulate_matmuls
from ascend_xla_backend.kernel.passes.canonicalise.simplify import simplify
from ascend_xla_backend.kernel.passes.legalise.flatten_rows import flatten_rows
from ascend_xla_backend.kernel.passes.legalise.instruction_selection import select_instructions
from ascend_xla_backend.kernel.passes.legalise.integer_expansion import expand_integers
from ascend_xla_backend.kernel.passes.legalise.layout import lay_out
from ascend_xla_backend.kernel.passes.legalise.localise_values import localise_values
from ascend_xla_backend.kernel.passes.legalise.matmul_offload import offload_matmuls
from ascend_xla_backend.kernel.passes.legalise.scalar_broadcast import broadcast_scalars
from ascend_xla_backend.kernel.passes.legalise.split_tiles import split_tiles
from ascend_xla_backend.kernel.passes.pipeline.matmul_fusion import fuse_matmuls
from ascend_xla_backend.kernel.passes.pipeline.strip_mining import mine_strips
from ascend_xla_backend.kernel.passes.pipeline.unroll_and_jam import unroll_and_jam
from ascend_xla_backend.kernel.passes.place.core_placement import place
from ascend_xla_backend.kernel.passes.place.matmul_lowering import lower_matmuls
from ascend_xla_backend.kernel.passes.place.prefetching import prefetch
from ascend_xla_backend.kernel.passes.schedule.l1_forwarding import forward_through_l1
from ascend_xla_backend.kernel.passes.schedule.list_scheduling import schedule_blocks
from ascend_xla_backend.kernel.passes.synchronise.streams import synchronise
from ascend_xla_backend.program.program import Program

VERIFY_VARIABLE = "ASCEND_VERIFY_IR"  # set it to 1 to verify the IR after every pass

_Before = TypeVar("_Before", bound=KernelIR)
_After = TypeVar("_After", bound=KernelIR | Program, covariant=True)


@dataclass(frozen=True)
class Pass(Generic[_Before, _After]):
    """One step of the compiler, and the property that holds of the IR from then on."""

    name: str
    dialect: type[_Before]
    run: Callable[[_Before, Chip], _After]
    establishes: Property | None = None

    def apply(self, kernel: KernelIR | Program, chip: Chip) -> _After:
        if not isinstance(kernel, self.dialect):
            found = type(kernel).__name__
            raise TypeError(f"`{self.name}` takes a {self.dialect.__name__}, not a {found}.")
        return self.run(kernel, chip)


# A test holds the table of passes in docs/compiler.md to these names, in this order.
PASSES = (
    # canonicalise/
    Pass("peel", TileKernel, peel_loops),
    Pass("simplify", TileKernel, simplify),
    Pass("accumulate", TileKernel, accumulate_matmuls),
    # pipeline/
    Pass("strip_mine", TileKernel, mine_strips),
    Pass("unroll_and_jam", TileKernel, unroll_and_jam),
    Pass("fuse", TileKernel, fuse_matmuls),
    # legalise/
    Pass("broadcast_scalars", TileKernel, broadcast_scalars),
    Pass("localise_values", TileKernel, localise_values, Property.LOCAL_TILES),
    Pass("integers", TileKernel, expand_integers, Property.EXPANDED_INTEGERS),
    Pass("offload_matmuls", TileKernel, offload_matmuls, Property.OFFLOADED_MATMULS),
    Pass("split_tiles", TileKernel, split_tiles),
    Pass("legalise", TileKernel, select_instructions, Property.SELECTED_INSTRUCTIONS),
    Pass("flatten", TileKernel, flatten_rows),
    Pass("lay_out", TileKernel, lay_out, Property.LAID_OUT),
    # schedule/
    Pass("list_schedule", TileKernel, schedule_blocks),
    Pass("forward_l1", TileKernel, forward_through_l1),
    # allocate/
    Pass("allocate", TileKernel, allocate_with_pins),
    Pass("pack", MachineKernel, pack, Property.PACKED),
    # place/
    Pass("place", MachineKernel, place),
    Pass("prefetch", PlacedKernel, prefetch),
    Pass("lower_matmuls", PlacedKernel, lower_matmuls, Property.LOWERED_MATMULS),
    # synchronise/
    Pass("synchronise", PlacedKernel, synchronise),
)
PASS_NAMES = ("frontend", *(step.name for step in PASSES))
# `inspect --after` also takes the names that some passes were first released under.
RELEASED_NAMES = {
    "interleave": "unroll_and_jam",
    "share": "broadcast_scalars",
    "confine": "localise_values",
    "hand_off": "offload_matmuls",
    "cut": "split_tiles",
    "order": "list_schedule",
    "chain": "forward_l1",
}


def lower_call(
    avals: Sequence[Shaped], params: Params, chip: Chip, last: str
) -> KernelIR | Program:
    """The IR after the pass named `last`. `avals` and `params` are a pallas_call's."""
    verifies = os.environ.get(VERIFY_VARIABLE) == "1"
    properties: set[Property] = set()
    translated = translate(avals, params, chip)
    if verifies:
        verify(translated, properties, after="frontend")
    kernel: KernelIR | Program = translated
    for step in PASSES[: PASS_NAMES.index(last)]:
        kernel = step.apply(kernel, chip)
        if step.establishes:
            properties.add(step.establishes)
        if verifies and not isinstance(kernel, Program):  # that is the checker's job
            verify(kernel, properties, after=step.name)
    return kernel


def compile_call(avals: Sequence[Shaped], params: Params, chip: Chip) -> Program:
    """Compiles a pallas_call, from its operands' types and its parameters."""
    program = lower_call(avals, params, chip, last=PASS_NAMES[-1])
    assert isinstance(program, Program)
    require_legal(program)
    return program
