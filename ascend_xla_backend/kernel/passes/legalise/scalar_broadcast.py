"""Lets matmuls depend on scalars that are computed from data, as in `pl.when(x.max() > 0)`.

Only the vector core that computed such a scalar has it, but the cube and the idle vector core
must take the same branches. So it is posted in the workspace, and all three read it between two
meetings.
"""

from dataclasses import replace
from typing import Any

from ascend_xla_backend.kernel.ir.tiles import Kernel, Op
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.kernel.passes.canonicalise.dead_code import prune
from ascend_xla_backend.program.control import If, Let, map_basic_blocks, variables_read, walk
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.scalars import name_of

# In a region of its own, so that nothing is moved across it.
_MEETING = If(1, (Op("meet", (), (1, 1), "f32"),))


def share_scalars(kernel: Kernel) -> Kernel:
    """A meeting is itself something that the cube must reach, so this repeats until none is new."""
    on_cube = prune(map_basic_blocks(kernel.body, _cube_work))
    needed = {name for statement in walk(on_cube) for name in variables_read(statement)}

    def is_needed(item: Any) -> bool:
        return (
            isinstance(item, Op) and item.name == "extract" and name_of(item.operands[0]) in needed
        )

    def post(segment: Body) -> Body:
        return tuple(x for item in segment for x in (_posted(item) if is_needed(item) else [item]))

    if not any(map(is_needed, walk(kernel.body))):
        return kernel
    return share_scalars(replace(kernel, body=map_basic_blocks(kernel.body, post)))


def _cube_work(segment: Body) -> Body:
    """The scalar code, and each matmul with the windows that the cube might use for it."""
    work = []
    for item in segment:
        if isinstance(item, Op) and item.name in ("matmul", "gemm"):
            sources = (x.operands[0] if x.name == "transpose" else x for x in item.tiles)
            windows = (item.written, *(x.operands[0] for x in sources if x.name == "load"))
            work.append(replace(item, name="meet", operands=windows))
        elif isinstance(item, Let) or item.name == "meet":
            work.append(item)
    return tuple(work)


def _posted(extract: Op) -> list[Any]:
    target, x = extract.operands
    mailbox = Tensor("mailbox", "workspace", x.dtype, (1, 1)).whole()
    store = replace(extract, name="store", operands=(mailbox, x))
    return [store, _MEETING, Let(target, "load", (mailbox,), extract.source), _MEETING]
