"""Finds the operands whose values a Program's scalar units read, and gathers those values.

The checker and the timing model run without tensor data, and so need to be given just these.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.control import Control, Let, variables_read, walk
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalars import name_of

Scalars = Mapping[str, ArrayLike] | Sequence[ArrayLike]  # by name, or from the first operand on


def scalar_operands(program: Program) -> list[Tensor]:
    """Returns the operands that the scalar units read."""
    lets = (x for x in walk(program.cube + program.vector) if isinstance(x, Let))
    read = {tensor for let in lets for tensor in _loaded_by(let)}
    return [tensor for tensor in program.operands if tensor in read]


def controlling_operands(program: Program) -> list[Tensor]:
    """Returns those scalar operands that control addresses or branches, and so the time.

    This is a backward slice from the loops, branches and transfers. A factor that only scales a
    tile is not in it.
    """
    needed: set[Tensor] = set()
    for stream in program.streams.values():
        setters: dict[str, list[Let]] = defaultdict(list)
        wanted: set[str] = set()
        for item in walk(stream):
            if isinstance(item, Let):
                setters[name_of(item.target)].append(item)
            elif isinstance(item, Control) or any(isinstance(x, Window) for x in item.operands):
                wanted.update(variables_read(item))
        while wanted:
            for let in setters.pop(wanted.pop(), ()):
                wanted.update(variables_read(let))
                needed.update(_loaded_by(let))
    return [tensor for tensor in program.operands if tensor in needed and tensor.read_only]


def missing_scalars(program: Program) -> list[Tensor]:
    """Returns the controlling operands whose values the Program does not hold."""
    return [tensor for tensor in controlling_operands(program) if tensor.data is None]


def given_scalars(program: Program, scalars: Scalars | None) -> dict[Tensor, np.ndarray]:
    """Returns the bytes of each scalar operand that is given, or that the Program holds."""
    tensors = {tensor.name: tensor for tensor in program.operands}
    if scalars is None:
        scalars = {}
    if not isinstance(scalars, Mapping):
        if len(scalars) > len(tensors):
            raise AscendError(f"{program.name} has {len(tensors)} operands, not {len(scalars)}.")
        scalars = dict(zip(tensors, scalars, strict=False))
    wanted = scalar_operands(program)
    held = {tensor.name: tensor.data for tensor in wanted}
    given = {}
    for name, values in (*held.items(), *scalars.items()):
        if name not in tensors:
            names = ", ".join(held) or "none"
            problem = f"{program.name} has no operand {name!r}."
            raise AscendError(problem, fix=f"Its scalars are: {names}.")
        tensor = tensors[name]
        if tensor in wanted and values is not None:
            shape = np.shape(values)
            if shape != tensor.shape:
                raise AscendError(f"`{name}` must have shape {tensor.shape}, not {shape}.")
            given[tensor] = np.asarray(values, NUMPY[tensor.dtype]).flatten().view(np.uint8)
    return given


def controlling_values(program: Program, scalars: Scalars | None) -> dict[Tensor, np.ndarray]:
    """Returns the bytes of the constants and of every controlling operand. None may be missing."""
    given = given_scalars(program, scalars)
    if missing := [x for x in missing_scalars(program) if x not in given]:
        names = ", ".join(f"`{x.name}` ({x.dtype}{list(x.shape)})" for x in missing)
        example = ", ".join(f'"{x.name}": ...' for x in missing)
        raise AscendError(
            f"the time of {program.name} depends on the values in {names}.",
            fix=f"Give them as scalars={{{example}}}.",
        )
    return {
        x: given[x].copy() if x in given else np.array(x.data, NUMPY[x.dtype], order="C")
        for x in (program.constants, *controlling_operands(program))
    }


def _loaded_by(let: Let) -> list[Tensor]:
    return [operand.tensor for operand in let.operands if isinstance(operand, Window)]
