"""Tile choices for linear attention's kernels, and the gate range that each can compute exactly."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ling_jax.errors import LingError
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.rows import MAX_DECODE_TOKENS, Rows
from ling_jax.kernels.tuned import ANY_SIZE, ANY_TOKENS_AND_HEADS, Tolerances

# A band's decay is split into exp(x) and exp(-x). float32 and bfloat16 end near e^88, and the
# small factor needs room below it for the keys that it multiplies.
MAX_EXPONENT = 76.0
# Decays are differences of a chunk's running sum, so they share its rounding error.
MAX_RUNNING_SUM = 640.0


@dataclass(frozen=True)
class KdaSchedule:
    """How a Pallas kernel of KDA, or of another linear attention, is tiled.

    Attributes:
        form: `chunked` walks each head's chunks in one kernel. `staged` first factorises all
            chunks side by side, which keeps the cores busy when heads are few. `recurrent`, for
            decode, takes a token at a time.
        chunk: Tokens solved together. A power of two from 16 to 128.
        band: Tokens that share one anchor for their decay. A power of two, at most `chunk`.
            1 chooses the form that is exact for any gate.
        value_split: Pieces into which a head's value channels are cut, each a parallel grid step.
        buffers: Grid steps that a core may have in flight, 1 or 2.
    """

    TOLERANCES: ClassVar[Tolerances] = {**ANY_TOKENS_AND_HEADS, "group": ANY_SIZE}

    form: Literal["chunked", "staged", "recurrent"] = "chunked"
    chunk: int = 64
    band: int = 16
    value_split: int = 1
    buffers: int = 2

    def __post_init__(self) -> None:
        allowed = {
            "form": ("chunked", "staged", "recurrent"),
            "chunk": (16, 32, 64, 128),
            "band": tuple(2**n for n in range(8) if 2**n <= self.chunk),
            "value_split": (1, 2, 4, 8),
            "buffers": (1, 2),
        }
        for name, options in allowed.items():
            if getattr(self, name) not in options:
                raise LingError(f"KDA's {name} is {getattr(self, name)!r}; use one of {options}.")

    @property
    def lowest_gate(self) -> float:
        """The most negative log decay that this schedule computes exactly."""
        if self.form == "recurrent" or self.band == 1:
            return -float("inf")
        return -min(MAX_EXPONENT / (self.band - 1), MAX_RUNNING_SUM / self.chunk)

    def covers(self, lower_bound: float | None) -> bool:
        return self.lowest_gate <= (-float("inf") if lower_bound is None else lower_bound)


CHUNKED = (KdaSchedule(), KdaSchedule(chunk=32, band=8), KdaSchedule(chunk=16, band=4))
ANY_GATE = KdaSchedule(band=1)
RECURRENT = KdaSchedule(form="recurrent")


def tuning_key(inputs: Inputs, rows: Rows, lower_bound: float | None) -> tuple[str, dict[str, Any]]:
    tokens, heads, value = inputs.v.shape
    shape = {"tokens": tokens, "heads": heads, "key": inputs.k.shape[2], "value": value}
    kernel: str = inputs.rule
    if rows.is_decode:
        kernel += "_decode"
    elif kernel == "kda" and chunked_schedule(lower_bound) is None:
        kernel += "_unbounded"
    group = {"group": inputs.group} if inputs.rule == "gdn" else {}
    return kernel, {**shape, **group, "dtype": inputs.q.dtype.name}


def chunked_schedule(lower_bound: float | None) -> KdaSchedule | None:
    """Returns the widest banded schedule that is exact down to `lower_bound`, if any is."""
    return next((schedule for schedule in CHUNKED if schedule.covers(lower_bound)), None)


def default_schedule(stride: int | None, lower_bound: float | None) -> KdaSchedule:
    # Short rows are cheaper token by token than as a mostly empty chunk.
    if stride is not None and stride <= MAX_DECODE_TOKENS:
        return RECURRENT
    return chunked_schedule(lower_bound) or ANY_GATE
