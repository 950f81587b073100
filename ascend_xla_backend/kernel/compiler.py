"""The passes in order, from a pallas_call to its Program."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ascend_xla_backend.checker.legality import require_legal
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.frontend.pallas import translate
from ascend_xla_backend.kernel.ir.tiles import Kernel
from ascend_xla_backend.kernel.passes.allocate.pinning import allocate_with_pins
from ascend_xla_backend.kernel.passes.allocate.workspace import pack
from ascend_xla_backend.kernel.passes.canonicalise.loop_peeling import peel
from ascend_xla_backend.kernel.passes.canonicalise.matmul_accumulation import accumulate
from ascend_xla_backend.kernel.passes.canonicalise.simplify import simplify
from ascend_xla_backend.kernel.passes.legalise.flatten_rows import flatten
from ascend_xla_backend.kernel.passes.legalise.instruction_selection import legalise
from ascend_xla_backend.kernel.passes.legalise.integer_expansion import expand_integers
from ascend_xla_backend.kernel.passes.legalise.layout import lay_out
from ascend_xla_backend.kernel.passes.legalise.localise_values import confine
from ascend_xla_backend.kernel.passes.legalise.matmul_offload import hand_off
from ascend_xla_backend.kernel.passes.legalise.scalar_broadcast import share_scalars
from ascend_xla_backend.kernel.passes.legalise.split_tiles import cut
from ascend_xla_backend.kernel.passes.pipeline.matmul_fusion import fuse
from ascend_xla_backend.kernel.passes.pipeline.unroll_and_jam import interleave
from ascend_xla_backend.kernel.passes.place.core_placement import place
from ascend_xla_backend.kernel.passes.schedule.l1_forwarding import chain
from ascend_xla_backend.kernel.passes.schedule.list_scheduling import order
from ascend_xla_backend.kernel.passes.synchronise.streams import synchronise
from ascend_xla_backend.program.program import Program


def kernel_passes(chip: Chip) -> dict[str, Callable[[Kernel], Kernel]]:
    return {
        "frontend": lambda kernel: kernel,
        "peel": peel,
        "simplify": simplify,
        "accumulate": accumulate,
        "interleave": partial(interleave, chip=chip),
        "fuse": fuse,
        "share": share_scalars,
        "confine": confine,
        "integers": expand_integers,
        "hand_off": hand_off,
        "cut": partial(cut, chip=chip),
        "legalise": legalise,
        "flatten": flatten,
        "lay_out": lay_out,
        "order": order,
        "chain": partial(chain, chip=chip),
        "allocate": partial(allocate_with_pins, chip=chip),
    }


def lower_call(
    avals: Sequence[Any], params: Mapping[str, Any], chip: Chip, last: str = "allocate"
) -> Kernel:
    """The tile IR after the pass named `last`. `avals` and `params` are a pallas_call's."""
    kernel = translate(avals, params)
    for name, run in kernel_passes(chip).items():
        kernel = run(kernel)
        if name == last:
            break
    return kernel


def compile_call(avals: Sequence[Any], params: Mapping[str, Any], chip: Chip) -> Program:
    kernel, constants, workspace = pack(lower_call(avals, params, chip))
    groups, cube, vector = place(kernel, chip)
    program = Program(
        kernel.name, chip, groups, kernel.operands, kernel.results, constants, workspace,
        synchronise(cube, chip), synchronise(vector, chip),
    )  # fmt: skip
    require_legal(program)
    return program
