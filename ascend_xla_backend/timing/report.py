"""A profile as text, and as plain data for JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from ascend_xla_backend.files import Json
from ascend_xla_backend.program.dtypes import ceil_div

if TYPE_CHECKING:
    from ascend_xla_backend.timing.profile import Profile, Stall

MAX_STALLS = 10
MIN_SHARE = 0.005


def format_profile(profile: Profile) -> str:
    """Returns the report that printing a profile gives."""
    program = profile.program
    chip = profile.program.chip
    lines = [
        f"{program.name} on the {chip.name}: {profile.time_us:,.1f} us modelled, "
        f"on {program.groups} of {chip.groups} core groups",
        profile.limit,
        "",
        *(f"{title:10}{text}" for title, text in _figures(profile)),
        "",
        "Critical path",
        *_path(profile),
    ]
    if guesses := ", ".join(str(source or "?") for source in profile.guesses):
        lines += ["", f"Branches or addresses depend on data, and were guessed, at {guesses}."]
    return "\n".join(lines)


def _figures(profile: Profile) -> Iterator[tuple[str, str]]:
    busy = profile.busy
    traffic = profile.traffic
    roofline = profile.roofline
    for title, unit in (("Busy", "cube"), ("", "vector")):
        pipes = (key for key in busy if key.startswith(unit))
        yield title, f"{unit:8}" + "  ".join(f"{x.partition('.')[2]} {busy[x]:.0%}" for x in pipes)
    shared = ("L2.read", "L2.write", "HBM")
    yield "", "shared  " + "  ".join(f"{x.replace('.', ' ')} {busy[x]:.0%}" for x in shared)
    moved = {name: format_bytes(count) for name, count in vars(traffic).items()}
    yield (
        "Moved",
        "{loaded} loaded and {stored} stored, {workspace} of it workspace".format(**moved),
    )
    yield "", "{hbm_read} read from HBM and {hbm_written} written to it".format(**moved)
    capacity = profile.program.chip.capacity
    used = (
        (name, ceil_div(top, 1024), capacity(name) // 1024) for name, top in profile.buffers.items()
    )
    yield "Buffers", "  ".join(f"{name} {top}/{size}" for name, top, size in used) + " KiB"
    bounds = f"cube {roofline.cube_us:,.1f}, vector {roofline.vector_us:,.1f}"
    ratio = f"{profile.time_us / profile.roofline_us:,.2f} times " if profile.roofline_us else ""
    yield "Roofline", f"{ratio}the largest of {bounds} and HBM {roofline.hbm_us:,.1f} us"


def _path(profile: Profile) -> Iterator[str]:
    def line(time_us: float, text: str) -> str:
        return f"{time_us:10,.1f} us {time_us / (profile.time_us or 1):4.0%}  {text}"

    stalls = profile.critical_path
    shown = [x for x in stalls[:MAX_STALLS] if x.time_us >= MIN_SHARE * profile.time_us]
    for stall in shown:
        where = f"{stall.source or '-'!s:24} {stall.instruction:14} {stall.pipe:12}"
        yield line(stall.time_us, f"{where} {_causes(stall)}")
    if rest := stalls[len(shown) :]:
        yield line(sum(stall.time_us for stall in rest), f"{len(rest)} more")
    yield line(profile.launch_us, "the launch")


def _causes(stall: Stall) -> str:
    shares = {cause: time / stall.time_us for cause, time in stall.causes.items()}
    return ", ".join(f"{cause} {share:.0%}" for cause, share in shares.items() if share >= 0.05)


def format_bytes(count: int) -> str:
    """Returns a size in the largest binary unit that it reaches, up to GiB."""
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:,.1f} {'KMG'[power - 1]}iB" if power else f"{count} bytes"


def as_data(profile: Profile) -> dict[str, Json]:
    """Returns a profile as `--json` gives it."""
    program = profile.program
    return {
        "kernel": program.name,
        "chip": program.chip.name,
        "groups": program.groups,
        "time_us": profile.time_us,
        "launch_us": profile.launch_us,
        "limit": profile.limit,
        "busy": profile.busy,
        "traffic": asdict(profile.traffic),
        "buffers": profile.buffers,
        "roofline": asdict(profile.roofline),
        "critical_path": [
            asdict(x) | {"source": str(x.source) if x.source else None}
            for x in profile.critical_path
        ],
        "guesses": [str(source) if source else None for source in profile.guesses],
    }
