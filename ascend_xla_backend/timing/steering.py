"""The values that decide a Program's branches and addresses."""

from collections import defaultdict

import numpy as np

from ascend_xla_backend.checker.check import Scalars, given_scalars
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.control import Control, Let, variables_read, walk
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalars import name_of


def needed_scalars(program: Program) -> list[Tensor]:
    """The operands on whose values the time depends. A factor that scales a tile is not one."""
    needed: set[Tensor] = set()
    for stream in program.streams.values():
        setters: dict[str, list[Let]] = defaultdict(list)
        wanted: set[str] = set()
        for item in walk(stream):
            if isinstance(item, Let):
                setters[name_of(item.target)].append(item)
            elif isinstance(item, Control) or item.name in ("TLOAD", "TSTORE"):
                wanted.update(variables_read(item))
        while wanted:
            for let in setters.pop(wanted.pop(), ()):
                wanted.update(variables_read(let))
                needed.update(x.tensor for x in let.operands if isinstance(x, Window))
    return [tensor for tensor in program.operands if tensor in needed and tensor.read_only]


def missing_scalars(program: Program) -> list[Tensor]:
    """Those that are needed, and that the Program does not hold."""
    return [tensor for tensor in needed_scalars(program) if tensor.data is None]


def known_values(program: Program, scalars: Scalars | None) -> dict[Tensor, np.ndarray]:
    """The bytes of each array that steers the Program."""
    given = given_scalars(program, {} if scalars is None else scalars)
    if missing := [x for x in missing_scalars(program) if x not in given]:
        names = ", ".join(f"`{x.name}` ({x.dtype}{list(x.shape)})" for x in missing)
        example = ", ".join(f'"{x.name}": ...' for x in missing)
        raise AscendError(
            f"the time of {program.name} depends on the values in {names}. "
            f"Give them as scalars={{{example}}}."
        )
    return {
        x: given[x].copy() if x in given else np.array(x.data, NUMPY[x.dtype], order="C")
        for x in (program.constants, *needed_scalars(program))
    }
