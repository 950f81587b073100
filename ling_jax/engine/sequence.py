"""Defines the state that the scheduler keeps for each request."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from ling_jax.images.placed import PlacedImage, with_digests

FinishReason = Literal["stop", "length", "error", "cancelled"]


@dataclass(eq=False)
class Sequence:
    """A request's tokens, the cache that it holds, and how far it has been computed.

    The first `prefill_length` tokens are fed in chunks, and the later ones one at a time.
    """

    uses_prefix_cache: ClassVar[bool] = True

    token_ids: list[int]
    prefill_length: int  # the prompt; after a preemption, all that had been computed
    max_length: int  # the most tokens that the caches will hold for it
    computed: int = 0  # tokens that the caches hold, once the passes in flight have ended
    awaited: int = 0  # tokens after `token_ids` that those passes draw, if the engine runs ahead
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    save_points: list[int] = field(default_factory=list)  # where its state is yet to be saved
    drafts: list[int] = field(default_factory=list)  # guesses at the tokens after `token_ids`
    cached_tokens: int = 0  # prompt tokens that the prefix cache supplied
    preemptions: int = 0
    is_suspect: bool = False  # it was in a step that failed
    finish_reason: FinishReason | None = None
    images: tuple[PlacedImage, ...] = ()  # in the order of their placeholders

    @property
    def prefix_ids(self) -> list[int]:
        """The token ids as the prefix cache knows them, with digests in place of images."""
        return with_digests(self.token_ids, self.images)

    @property
    def length(self) -> int:
        """The number of its tokens, with those that are awaited."""
        return len(self.token_ids) + self.awaited

    @property
    def is_decoding(self) -> bool:
        """Whether prefill has finished."""
        return self.computed >= self.prefill_length

    def cancel(self) -> None:
        """Ends the sequence, from any thread. The next step frees its slot and its pages."""
        self.finish_reason = self.finish_reason or "cancelled"
