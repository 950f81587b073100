"""One request, and how far it has come."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "error", "cancelled"]


@dataclass(eq=False)
class Sequence:
    """The prompt is fed in chunks, and each token after it alone."""

    token_ids: list[int]
    prompt_length: int
    max_length: int  # the most tokens that the caches will hold for it
    computed: int = 0  # tokens that the caches hold now
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
