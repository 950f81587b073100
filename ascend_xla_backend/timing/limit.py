"""Says in a sentence what limits a kernel, and what might help."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ascend_xla_backend.timing.profile import Profile

SATURATED = 0.75  # of the time after the launch

# Each resource's name and remedy. The shared ones come first, since a pipe that waits for one of
# them is busy too, and so does arithmetic, since what feeds it has little to gain.
_RESOURCES = {
    "HBM": ("HBM's bandwidth", "move fewer bytes"),
    "L2.read": ("L2's read bandwidth", "use each block more once it is loaded"),
    "L2.write": ("L2's write bandwidth", "store less, or in a narrower type"),
    "cube.M": ("the cube's arithmetic", "only fewer or narrower products will help"),
    "vector.V": ("vector arithmetic", "do less of it, or give it to the cube"),
    "cube.MTE2": ("the cube's loading", "use larger blocks, in rows of 512 bytes or more"),
    "cube.MTE1": ("the path from L1 to L0", "use larger and squarer matmuls"),
    "cube.FIX": ("the cube's storing", "use deeper matmuls, or narrower results"),
    "vector.MTE2": ("the vector cores' loading", "load less, in rows of 512 bytes or more"),
    "vector.MTE3": ("the vector cores' storing", "store less, in rows of 512 bytes or more"),
    "cube.S": ("the cube's scalar unit", "use fewer and larger grid steps"),
    "vector.S": ("the vector cores' scalar units", "use fewer and larger grid steps"),
}


def what_limits(profile: Profile) -> str:
    """Names the first resource that is saturated, or else the pipes that wait the most."""
    launch = profile.launch_us / (profile.time_us or 1)
    if launch >= 0.5:
        return f"The launch takes {launch:.0%} of the time: give the kernel more work, or fuse it."
    busiest = profile.busiest
    used = profile.program.groups
    groups = profile.program.chip.groups
    pipe = next((x for x in _RESOURCES if busiest[x] >= SATURATED), None)
    is_shared = pipe is not None and pipe.startswith(("HBM", "L2"))
    if pipe:
        name, remedy = _RESOURCES[pipe]
        where = "" if is_shared else " on the busiest core"
        finding = f"It is limited by {name}, busy for {busiest[pipe]:.0%} of the run{where}"
        if _is_mostly_start_up(profile, pipe):
            remedy = "most of that is the start-up of short instructions, so use larger blocks"
    else:
        finding, remedy = _waiting(profile)
    if not is_shared and 4 * used <= 3 * groups:
        finding += f", and it has work for only {used} of the {groups} core groups"
        remedy = "cut it into more parallel grid steps"
    return f"{finding}: {remedy}."


def _is_mostly_start_up(profile: Profile, pipe: str) -> bool:
    roofline = profile.roofline
    program = profile.program
    at_peak = {"cube.M": roofline.cube_us, "vector.V": roofline.vector_us}
    spent = profile.busy[pipe] * profile.time_us * program.groups / program.chip.groups
    return pipe in at_peak and at_peak[pipe] < spent / 3


def _waiting(profile: Profile) -> tuple[str, str]:
    """Returns the finding and the remedy for a kernel in which no resource is saturated."""
    times: dict[str, float] = defaultdict(float)
    for stall in profile.critical_path:
        times[stall.pipe] += stall.time_us
    pipes = sorted(times.keys() & _RESOURCES, key=lambda pipe: (-times[pipe], pipe))
    names = [_RESOURCES[pipe][0] for pipe in pipes[:2]]
    finding = f"Its pipes wait for each other, most of all for {' and '.join(names)}"
    return finding, "overlap more steps with pl.Buffered, or use larger blocks"
