"""Formats an Executable as text: its Programs, then its buffers, then its steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote

import numpy as np

from ascend_xla_backend.program.steps import Branch, Buffer, Collective, Launch, Loop, Steps
from ascend_xla_backend.program.text import format_bytes, format_chip

if TYPE_CHECKING:
    from ascend_xla_backend.program.executable import Executable

FORMAT_VERSION = 1


def format_executable(executable: Executable) -> str:
    """Returns the text that `parse` reads back."""
    labels = _labels(executable)
    lines = [
        f"format {FORMAT_VERSION}",
        f"executable {executable.name}",
        format_chip(executable.chip),
        f"ranks {executable.ranks}",
    ]
    for key, program in {id(x): x for x in executable.programs}.items():
        lines += ["", f"kernel {labels[key]}", str(program).rstrip()]
    lines.append("")
    for buffer in executable.buffers:
        lines += _buffer_lines(buffer)
    lines += [
        "",
        f"takes ({_names(executable.arguments)})",
        f"returns ({_names(executable.results)})",
        "steps:",
        *_step_lines(executable.steps, labels, "  "),
    ]
    return "\n".join([*lines, "end", ""])


def format_steps(executable: Executable) -> str:
    """Returns just the steps, which is the part of the text that people read."""
    return "".join(f"{x}\n" for x in _step_lines(executable.steps, _labels(executable), ""))


def _labels(executable: Executable) -> dict[int, str]:
    """Gives each distinct Program a name of its own, by its `id`."""
    uses = Counter[str]()
    labels = {}
    for key, program in {id(x): x for x in executable.programs}.items():
        uses[program.name] += 1
        labels[key] = program.name + (f".{uses[program.name]}" if uses[program.name] > 1 else "")
    return labels


def _buffer_lines(buffer: Buffer) -> Iterator[str]:
    place = f" at {buffer.offset}" if buffer.role == "temporary" else ""
    shape = ",".join(map(str, buffer.shape))
    yield f"{buffer.role} %{buffer.name} {buffer.dtype}[{shape}]{place}"
    if buffer.data is not None:
        yield from format_bytes(np.frombuffer(buffer.data.tobytes(), np.uint8))


def _step_lines(steps: Steps, labels: Mapping[int, str], indent: str) -> Iterator[str]:
    def nested(heading: str, region: Steps) -> Iterator[str]:
        yield f"{indent}{heading}:"
        yield from _step_lines(region, labels, indent + "  ")

    for step in steps:
        match step:
            case Launch():
                call = f"{labels[id(step.program)]}({_names(step.operands)})"
                kernels = f" with {','.join(step.kernels)}" if step.kernels else ""
                yield f"{indent}launch {call} -> ({_names(step.results)}){kernels}{_origin(step)}"
            case Collective():
                call = f"{step.kind} {step.dtype} %{step.operand.name} -> %{step.result.name}"
                reduction = "" if step.reduction == "sum" else f" by {step.reduction}"
                groups = ";".join(",".join(map(str, group)) for group in step.groups)
                yield f"{indent}{call}{reduction} among [{groups}]{_origin(step)}"
            case Loop():
                yield from nested("loop", step.head)
                yield from nested(f"while %{step.condition.name}", step.body)
            case Branch():
                yield f"{indent}switch %{step.index.name}"
                for number, case in enumerate(step.cases):
                    yield from nested(f"case {number}", case)


def _names(buffers: Sequence[Buffer]) -> str:
    return ", ".join(f"%{buffer.name}" for buffer in buffers)


def _origin(step: Launch | Collective) -> str:
    """A scope is the user's own text, so it is escaped as in a URL."""
    scope = f" in {quote(step.scope, safe='/()')}" if step.scope else ""
    has_source = step.source and not step.source.is_program_text
    return scope + (f"  # {step.source}" if has_source else "")
