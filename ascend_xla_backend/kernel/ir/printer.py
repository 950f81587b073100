"""The tile IR as text, for reading."""

from typing import Any

from ascend_xla_backend.kernel.ir.tiles import EFFECTS, Kernel, Op
from ascend_xla_backend.program.control import walk
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.text import format_body, format_operand


def format_kernel(kernel: Kernel) -> str:
    tiles = (
        item for item in walk(kernel.body) if isinstance(item, Op) and item.name not in EFFECTS
    )
    numbers = {op: number for number, op in enumerate(tiles)}
    unnamed: dict[Tensor, int] = {}

    def operand(x: Any) -> str:
        if isinstance(x, Window) and x.tensor.role not in ("input", "output"):
            return format_operand(x).replace(
                "[", f"{unnamed.setdefault(x.tensor, len(unnamed))}[", 1
            )
        return f"%{numbers[x]}" if isinstance(x, Op) else format_operand(x)

    def describe(item: Any) -> str:
        text = f"{item.name} {', '.join(map(operand, item.operands))}".rstrip()
        if isinstance(getattr(item, "attribute", None), int | tuple):
            text += f" {{{item.attribute}}}"
        if isinstance(item, Op) and item in numbers:
            return f"%{numbers[item]}: {item.dtype} {item.shape[0]}x{item.shape[1]} = {text}"
        return text

    axes = ", ".join(f"{index} < {extent}" for index, extent in kernel.parallel)
    heading = f"kernel {kernel.name}" + (f", in parallel over {axes}" if axes else "")
    return "\n".join([f"{heading}:", *format_body(kernel.prologue + kernel.body, describe), ""])
