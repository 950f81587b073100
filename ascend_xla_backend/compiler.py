"""The passes in order, from a pallas_call to its Program."""

from collections.abc import Mapping, Sequence
from typing import Any

from ascend_xla_backend.checker.legality import check_legality
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.frontend.pallas import translate
from ascend_xla_backend.passes.allocate import allocate
from ascend_xla_backend.passes.confine import confine
from ascend_xla_backend.passes.cut import cut
from ascend_xla_backend.passes.hand_off import hand_off
from ascend_xla_backend.passes.integers import expand_integers
from ascend_xla_backend.passes.lay_out import lay_out
from ascend_xla_backend.passes.legalise import legalise
from ascend_xla_backend.passes.order import order
from ascend_xla_backend.passes.pack import pack
from ascend_xla_backend.passes.place import place
from ascend_xla_backend.passes.simplify import simplify
from ascend_xla_backend.passes.synchronise import synchronise
from ascend_xla_backend.program.program import Program


def compile_call(avals: Sequence[Any], params: Mapping[str, Any], chip: Chip) -> Program:
    """`avals` and `params` are those of a pallas_call equation."""
    kernel = simplify(translate(avals, params))
    kernel = cut(hand_off(expand_integers(confine(kernel))), chip)
    kernel = order(lay_out(legalise(kernel)))
    kernel, constants, workspace = pack(allocate(kernel, chip))
    groups, cube, vector = place(kernel, chip)
    program = Program(
        kernel.name, chip, groups, kernel.operands, kernel.results, constants, workspace,
        synchronise(cube, chip), synchronise(vector, chip),
    )  # fmt: skip
    check_legality(program)
    return program
