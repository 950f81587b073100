"""How a reply's tokens are chosen, and when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from ling_jax.errors import LingError


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """`temperature`, `top_p` and `top_k` default to the checkpoint's own, else 0.6, 0.95 and 0.

    Attributes:
        temperature: 0 always takes the likeliest token.
        top_p: Sample from the fewest tokens whose probabilities reach this.
        top_k: Sample from this many tokens at most; 0 or -1 sets no limit. It applies before top_p.
        seed: The same seed and prompt give the same reply, whatever else is in the batch.
        max_tokens: The reply ends here, or at the end of the context, with reason `length`.
        stop: Strings that end the reply, and are left out of it.
        stop_token_ids: Ids that end it, besides the checkpoint's own.
        ignore_eos: Go on past the checkpoint's own stop ids.
    """

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    max_tokens: int = 4096
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        def settle(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        if self.temperature is not None and not _is_between(self.temperature, 0, 1e6):
            _refuse("temperature", self.temperature, "a number from 0 to 1e6")
        if self.top_p is not None and not (_is_between(self.top_p, 0, 1) and self.top_p > 0):
            _refuse("top_p", self.top_p, "above 0 and at most 1")
        for name, least in (("top_k", -1), ("seed", 0)):
            if getattr(self, name) is not None:
                settle(name, whole_number(name, getattr(self, name), least))
        settle("max_tokens", whole_number("max_tokens", self.max_tokens, 1))
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(s and isinstance(s, str) for s in stop):
            _refuse("stop", self.stop, "a string or a list of strings, none empty")
        settle("stop", tuple(stop))
        ids = self.stop_token_ids or ()
        if not isinstance(ids, Sequence):
            _refuse("stop_token_ids", ids, "a list of ids")
        settle("stop_token_ids", tuple(whole_number("a stop id", token, 0) for token in ids))
        if self.ignore_eos not in (True, False):
            _refuse("ignore_eos", self.ignore_eos, "true or false")

    def with_defaults(self, defaults: "SamplingParams") -> "SamplingParams":
        unset = (name for name in ("temperature", "top_p", "top_k") if getattr(self, name) is None)
        return replace(self, **{name: getattr(defaults, name) for name in unset})


def sample(logits: np.ndarray, params: SamplingParams, random: np.random.Generator) -> int:
    """One token from logits [vocab], in which forbidden tokens are at minus infinity."""
    if not params.temperature:
        return int(logits.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / params.temperature)
    tokens = np.flatnonzero(weights)
    if params.top_k and 0 < params.top_k < tokens.size:
        tokens = np.sort(tokens[np.argpartition(-weights[tokens], params.top_k)[: params.top_k]])
    if params.top_p is not None and params.top_p < 1:
        total = weights[tokens].sum()
        # Tokens this unlikely cannot add up to what top_p leaves out, so they need no sorting.
        tokens = tokens[weights[tokens] >= (1 - params.top_p) * total / tokens.size]
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        kept = np.searchsorted(weights[tokens].cumsum(), params.top_p * total) + 1
        tokens = np.sort(tokens[:kept])
    running = weights[tokens].cumsum()
    return int(tokens[np.searchsorted(running, random.random() * running[-1])])


def whole_number(name: str, value: Any, least: int) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool) or value < least:
        _refuse(name, value, f"a whole number, {least} or more")
    return int(value)


def _is_between(value: Any, least: float, most: float) -> bool:
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return is_number and least <= value <= most


def _refuse(name: str, value: object, wanted: str) -> None:
    raise LingError(f"{name} is {repr(value)[:80]}, but it must be {wanted}.")
