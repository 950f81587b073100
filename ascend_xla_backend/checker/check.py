"""The whole check: legality, then a walk through every group's streams with no tensor data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.checker.legality import check_legality
from ascend_xla_backend.checker.values import World
from ascend_xla_backend.checker.walk import Walk
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.control import Let, walk
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import Program

Scalars = Mapping[str, Any] | Sequence[Any]
GUESSES = 4


def check(program: Program, scalars: Scalars | None = None) -> list[Diagnostic]:
    """Everything that is wrong with a Program, or that cannot be proved right. Empty if it is safe.

    `scalars` gives the operands that steer its addresses and branches, such as a page table: by
    name, or in order from the first operand. They override any that the Program holds.
    """
    given = given_scalars(program, {} if scalars is None else scalars)
    found: dict[object, Diagnostic] = {}
    for diagnostic in check_legality(program):
        found.setdefault(diagnostic, diagnostic)
    for attempt in range(0 if found else GUESSES):
        world = World(given, attempt)
        Walk(program, world, found).run()
        if not world.guesses:
            break
    return sorted(found.values(), key=lambda x: ("error", "warning", "unproved").index(x.severity))


def steering_operands(program: Program) -> list[Tensor]:
    """Those that the scalar units read."""
    lets = (x for stream in program.streams.values() for x in walk(stream) if isinstance(x, Let))
    read = {x.operands[0].tensor for x in lets if isinstance(x.operands[0], Window)}
    return [tensor for tensor in program.operands if tensor in read]


def given_scalars(program: Program, scalars: Scalars) -> dict[Tensor, np.ndarray]:
    """The bytes of each steering operand that is given, or that the Program holds."""
    tensors = {tensor.name: tensor for tensor in program.operands}
    if not isinstance(scalars, Mapping):
        if len(scalars) > len(tensors):
            raise AscendError(f"{program.name} has {len(tensors)} operands, not {len(scalars)}.")
        scalars = dict(zip(tensors, scalars, strict=False))
    given, wanted = {}, steering_operands(program)
    settled = {tensor.name: tensor.data for tensor in wanted}
    for name, values in (*settled.items(), *scalars.items()):
        if name not in tensors:
            names = ", ".join(tensor.name for tensor in wanted) or "none"
            raise AscendError(f"{program.name} has no operand {name!r}. Its scalars are: {names}.")
        if (tensor := tensors[name]) in wanted and values is not None:
            if np.shape(values) != tensor.shape:
                raise AscendError(
                    f"`{name}` must have shape {tensor.shape}, not {np.shape(values)}."
                )
            given[tensor] = np.asarray(values, NUMPY[tensor.dtype]).flatten().view(np.uint8)
    return given
