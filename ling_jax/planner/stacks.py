"""Reads stacks. A stack is the software that serves a model, described by a few constants."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ling_common.schema import Number, Table, Violation, is_format, number_from, validate
from ling_common.text import parse_toml
from ling_jax.errors import LingError
from ling_jax.files import read_text
from sharding.topology import DEFAULT_MODE, Mode, Topology

DEFAULT_STACK = "vendor-graph"  # as the vendor's recipe runs
FOLDER = Path(__file__).with_name("data") / "stacks"

_Microseconds = Annotated[Number, number_from(0, 1e7)]
_Factor = Annotated[Number, number_from(0.01, 100)]
_Error = Annotated[Number, number_from(0, 10)]


class Constants(Table):
    """A stack's file. Launches are counted in ling-jax's Executables, whatever the stack.

    Attributes:
        request_us: What the front end adds to a request's first token.
        step_us: The host's time in every step, during which the device waits.
        sequence_us: What each sequence in a step adds to that.
        prefill_launch_us: The host's time to enqueue a launch of a prefill pass. A pass takes the
            longer of the host's time and the device's.
        decode_launch_us: The same in decode. It is 0 if that replays a captured graph.
        collective_launch_us: The same for a collective, in any pass that is not captured.
        prefill_factor: Its kernels' time over ling-jax's in prefill, for how it fuses and tiles.
        decode_factor: The same in decode.
        mixes_prefill: Whether a step's prefill and decode tokens share one pass.
        rollback: How it undoes rejected drafts: by a state for each draft, or by replaying.
        collectives: The topology's mode in which it issues them.
        first_token_error: The median error of its plans, on sources left out of the fit.
        token_error: The same for the time per token.
    """

    request_us: _Microseconds = 0
    step_us: _Microseconds = 0
    sequence_us: _Microseconds = 0
    prefill_launch_us: _Microseconds = 0
    decode_launch_us: _Microseconds = 0
    collective_launch_us: _Microseconds = 0
    prefill_factor: _Factor = 1
    decode_factor: _Factor = 1
    mixes_prefill: bool = Field(False, strict=True, description="true or false")
    rollback: Literal["states", "replay"] = Field("states", description='"states" or "replay"')
    collectives: str = Field(DEFAULT_MODE, description="the name of a mode, in quotes")
    first_token_error: _Error | None = Field(None, description="a share, such as 0.15")
    token_error: _Error | None = Field(None, description="a share, such as 0.15")


@dataclass(frozen=True)
class Stack:
    """A stack's constants, and what the user has measured of its collectives, if anything."""

    name: str
    constants: Constants
    measured_mode: Mode | None = None

    def mode_on(self, topology: Topology) -> Mode:
        return self.measured_mode or topology.mode(self.constants.collectives)


def find_stack(name: str = DEFAULT_STACK) -> Stack:
    """Returns a shipped stack by its name, or reads a .toml file."""
    if name.lower().endswith(".toml"):
        return Stack(name, _read(Path(name)))
    shipped = _shipped()
    if (key := name.strip().lower().replace("_", "-")) not in shipped:
        raise LingError(
            f"There is no stack {name!r:.60}. Choose {', '.join(shipped)}, or a .toml file."
        )
    return shipped[key]


@cache
def _shipped() -> dict[str, Stack]:
    return {path.stem: Stack(path.stem, _read(path)) for path in sorted(FOLDER.glob("*.toml"))}


def _read(path: Path) -> Constants:
    def explain(fault: Violation) -> LingError:
        if fault.kind == "unknown":
            return LingError(f"{path} has an unknown key, `{fault.key}`.", fix=fault.fix)
        return LingError(f"`{fault.key}` in {path} is {fault.found}.", fix=fault.fix)

    values = parse_toml(read_text(path, max_mib=1), str(path), LingError)
    if not is_format(values.pop("format", 1), 1):
        raise LingError(
            f"This version reads stacks of format 1, and {path} is not one. Upgrade it."
        )
    if not values:
        raise LingError(f"{path} sets no constant. Start from a file in {FOLDER}.")
    return validate(Constants, values, explain)
