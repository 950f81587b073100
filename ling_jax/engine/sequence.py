"""One request, and how far it has come."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

FinishReason = Literal["stop", "length", "error", "cancelled"]


@dataclass(eq=False)
class Sequence:
    """Its first `prefill_length` tokens are fed in chunks, and each token after them alone."""

    uses_prefix_cache: ClassVar[bool] = True

    token_ids: list[int]
    prefill_length: int  # the prompt; after a preemption, all that had been computed
    max_length: int  # the most tokens that the caches will hold for it
    computed: int = 0  # tokens that the caches hold now
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    save_points: list[int] = field(default_factory=list)  # where its state is yet to be saved
    drafts: list[int] = field(default_factory=list)  # guesses at the tokens after `token_ids`
    cached_tokens: int = 0  # of its prompt, that the prefix cache supplied
    preemptions: int = 0
    is_suspect: bool = False  # it was in a step that failed
    finish_reason: FinishReason | None = None

    @property
    def is_decoding(self) -> bool:
        return self.computed >= self.prefill_length

    def cancel(self) -> None:
        """Any thread may call this. The next step takes back what the sequence holds."""
        self.finish_reason = self.finish_reason or "cancelled"
