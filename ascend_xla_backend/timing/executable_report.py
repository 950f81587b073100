"""An Executable's profile as text, and as plain data for JSON."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ascend_xla_backend.files import Json
from ascend_xla_backend.program.steps import Collective
from ascend_xla_backend.timing.report import format_bytes
from ascend_xla_backend.timing.stream import TimedStep

if TYPE_CHECKING:
    from ascend_xla_backend.timing.executable_profile import ExecutableProfile, Part

MAX_KERNELS = 20
_UNSCOPED = "(no scope)"


def format_executable_profile(profile: ExecutableProfile, kernels: int = MAX_KERNELS) -> str:
    """Returns the report that printing a profile gives, with the longest `kernels`."""
    sections = [list(_summary(profile))]
    if any(part.name for part in profile.by_layer):
        layers = [(x.name or _UNSCOPED, x) for x in profile.by_layer]
        sections.append(list(_table("By layer", layers, profile)))
    if [x.name for x in profile.by_scope] != [x.name for x in profile.by_layer]:
        scopes = [(_indented(x.name), x) for x in profile.by_scope]
        sections.append(list(_table("By scope", scopes, profile)))
    shown = [(f"{x.name}  {_origin(x)}", x) for x in profile.by_kernel[:kernels]]
    sections.append(list(_table("By kernel", shown, profile)))
    if rest := profile.by_kernel[kernels:]:
        sections[-1].append(_row(_figures(rest, profile), f"{len(rest):,} more"))
    if profile.collectives:
        sections.append(list(_collectives(profile)))
    if profile.assumptions:
        sections.append([textwrap.fill(x, 100) for x in profile.assumptions])
    return "\n\n".join("\n".join(section) for section in sections)


def executable_data(profile: ExecutableProfile) -> dict[str, Json]:
    """Returns a profile as `--json` gives it."""
    kernels = [_part_data(x) | _kernel_data(x) for x in profile.by_kernel]
    return _part_data(profile) | {
        "chip": profile.executable.chip.name,
        "ranks": profile.executable.ranks,
        "by_layer": [_part_data(x) for x in profile.by_layer],
        "by_scope": [_part_data(x) for x in profile.by_scope],
        "by_kernel": kernels,
        "by_collective": [
            {"kind": kind, "ranks": ranks, "bytes": size, "count": len(steps)}
            for (kind, ranks, size), steps in _equal_collectives(profile).items()
        ],
        "assumptions": profile.assumptions,
    }


def _part_data(part: Part) -> dict[str, Json]:
    return {
        "name": part.name,
        "time_us": part.time_us,
        "launch_us": part.launch_us,
        "roofline_us": part.roofline_us,
        "launches": part.launches,
        "collectives": part.collectives,
    }


def _kernel_data(kernel: Part) -> dict[str, Json]:
    first = kernel.steps[0].step
    return {"scope": first.scope, "source": str(first.source) if first.source else None}


def _summary(profile: ExecutableProfile) -> Iterator[str]:
    executable = profile.executable
    where = f", on one of {executable.ranks} ranks" if executable.ranks > 1 else ""
    yield (
        f"{executable.name} on the {executable.chip.name}: {profile.time_us:,.1f} us modelled, in "
        f"{profile.launches:,} launches{where}"
    )
    yield (
        f"Launching takes {profile.launch_us:,.1f} us of that. The roofline is "
        f"{profile.roofline_us:,.1f} us, and {profile.hbm_roofline_us:,.1f} us for HBM alone."
    )
    if profile.communication_us:
        yield f"{profile.collectives:,} collectives take {profile.communication_us:,.1f} us more."
    elif profile.collectives:
        yield f"The time leaves out {profile.collectives:,} collectives."


def _table(title: str, rows: Sequence[tuple[str, Part]], whole: Part) -> Iterator[str]:
    yield _row(("us", "share", "launches", "us each", "roofline", "ratio"), title)
    for label, part in rows:
        yield _row(_figures([part], whole), label)


def _row(cells: Sequence[str], label: str) -> str:
    widths = 11, 7, 10, 10, 11, 7
    return "".join(map(str.rjust, cells, widths)) + f"  {label}".rstrip()


def _figures(parts: Sequence[Part], whole: Part) -> list[str]:
    time_us = sum(x.time_us for x in parts)
    launches = sum(x.launches for x in parts)
    roofline_us = sum(x.roofline_us for x in parts)
    return [
        f"{time_us:,.1f}",
        f"{time_us / (whole.time_us or 1):.1%}",
        f"{launches:,}",
        f"{time_us / (launches or 1):,.1f}",
        f"{roofline_us:,.1f}",
        f"{time_us / roofline_us:.1f}" if time_us < 1000 * roofline_us else "-",
    ]


def _indented(scope: str) -> str:
    *outer, name = scope.split("/")
    return "  " * len(outer) + (name or _UNSCOPED)


def _origin(kernel: Part) -> str:
    first = kernel.steps[0].step
    return f"{first.scope} {first.source or ''}".strip()


def _collectives(profile: ExecutableProfile) -> Iterator[str]:
    yield _row(("us", "ranks", "count", "us each", "bytes", ""), "Collectives")
    for (kind, ranks, size), steps in _equal_collectives(profile).items():
        time_us = sum(x.time_us for x in steps)
        total, each = (f"{x:,.1f}" if x else "-" for x in (time_us, time_us / len(steps)))
        yield _row((total, str(ranks), f"{len(steps):,}", each, format_bytes(size), ""), kind)


def _equal_collectives(profile: ExecutableProfile) -> dict[tuple[str, int, int], list[TimedStep]]:
    """Groups the collectives by their kind, their ranks and the bytes of their larger buffer."""
    groups: dict[tuple[str, int, int], list[TimedStep]] = defaultdict(list)
    for timed in profile.steps:
        if isinstance(step := timed.step, Collective):
            size = max(step.operand.size, step.result.size)
            groups[step.kind, len(step.groups[0]), size].append(timed)
    return groups
