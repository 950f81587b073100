"""The sampling parameters of a request, and the log-probabilities that it can ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from ling_jax.errors import LingError

MAX_LOGPROBS = 20
MAX_FORM_CHARACTERS = 2**16  # in a regex, a grammar, or all of a list of choices
# A model can supply defaults for these fields of `SamplingParams`.
MODEL_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class _Unset(float):
    """A default value that can be told apart from the same number given by the caller."""


_NO_MIN_P = _Unset(0.0)
_NO_PENALTY = _Unset(1.0)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings that decide how a reply's tokens are chosen, and when it ends.

    Where `temperature`, `top_p`, `top_k`, `min_p` or `repetition_penalty` is not given, the model's
    default applies. That comes from its generation_config.json and its family's chat format.

    Attributes:
        temperature: 0 always takes the likeliest token.
        top_p: Sample from the fewest tokens whose probabilities reach this.
        top_k: Sample from this many tokens at most; 0 or -1 sets no limit. It applies before top_p.
        min_p: Leave out tokens less likely than this share of the likeliest. It applies first.
        seed: The same seed and prompt give the same reply, whatever else is in the batch.
        max_tokens: The reply ends here, or at the end of the context, with reason `length`.
        stop: Strings that end the reply, and are left out of it.
        stop_token_ids: Ids that end it, besides the checkpoint's own.
        ignore_eos: Go on past the checkpoint's own stop ids.
        presence_penalty, frequency_penalty: Taken from the logit of a token that the reply holds:
            once, and once for each time that it does.
        repetition_penalty: Divides a positive logit, or multiplies a negative one, of each token
            in the prompt or the reply.
        logit_bias: Added to the logits of these token ids.
        logprobs: Report each token's log-probability, and this many of the likeliest beside it.
        json_schema: The reply, after any reasoning, is JSON that this schema accepts.
        regex, choice, grammar: Or else it matches this regular expression, is one of these strings,
            or follows this grammar in Lark or GBNF.
        min_tokens: No stop id or stop string ends the reply until it has this many tokens.
        prompt_logprobs: As `logprobs`, for the prompt's tokens. `max_tokens` may then be 0.
    """

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    max_tokens: int = 4096
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_p: float = _NO_MIN_P
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = _NO_PENALTY
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    min_tokens: int = 0
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        def store(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        if self.temperature is not None and not _is_between(self.temperature, 0, 1e6):
            _refuse("temperature", self.temperature, "a number from 0 to 1e6")
        if self.top_p is not None and not (_is_between(self.top_p, 0, 1) and self.top_p > 0):
            _refuse("top_p", self.top_p, "above 0 and at most 1")
        for name, least in (("top_k", -1), ("seed", 0), ("logprobs", 0), ("prompt_logprobs", 0)):
            if getattr(self, name) is not None:
                store(name, whole_number(name, getattr(self, name), least))
        fewest = 1 if self.prompt_logprobs is None else 0
        store("max_tokens", whole_number("max_tokens", self.max_tokens, fewest))
        why = ", which is max_tokens"
        store(
            "min_tokens", whole_number_up_to("min_tokens", self.min_tokens, self.max_tokens, why, 0)
        )
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(s and isinstance(s, str) for s in stop):
            _refuse("stop", self.stop, "a string or a list of strings, none empty")
        store("stop", tuple(stop))
        ids = self.stop_token_ids or ()
        if not isinstance(ids, Sequence):
            _refuse("stop_token_ids", ids, "a list of ids")
        store("stop_token_ids", tuple(whole_number("a stop id", token, 0) for token in ids))
        if self.ignore_eos not in (True, False):
            _refuse("ignore_eos", self.ignore_eos, "true or false")
        for name, low, high in (
            ("min_p", 0, 1),
            ("presence_penalty", -2, 2),
            ("frequency_penalty", -2, 2),
            ("repetition_penalty", 0.01, 100),
        ):
            if not _is_between(getattr(self, name), low, high):
                _refuse(name, getattr(self, name), f"a number from {low} to {high}")
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(self, name) or 0) > MAX_LOGPROBS:
                _refuse(name, getattr(self, name), f"at most {MAX_LOGPROBS}")
        if self.logit_bias is not None:
            store("logit_bias", _checked_bias(self.logit_bias))
        self._check_form()
        if self.choice is not None:
            store("choice", tuple(self.choice))

    def _check_form(self) -> None:
        """Checks the settings that constrain the reply's text."""
        if not isinstance(self.json_schema, Mapping | None):
            _refuse("json_schema", self.json_schema, "a JSON Schema, as an object")
        forms = ("json_schema", "regex", "choice", "grammar")
        given = [name for name in forms if getattr(self, name) is not None]
        if len(given) > 1:
            raise LingError(f"{given[0]} and {given[1]} do not go together. Leave one out.")
        for name in set(given) - {"json_schema"}:
            value = getattr(self, name)
            texts = value if name == "choice" else [value]
            is_list = isinstance(texts, list | tuple) and len(texts) > 0
            if not is_list or not all(text and isinstance(text, str) for text in texts):
                kind = "a list of strings, none" if name == "choice" else "a string that is not"
                _refuse(name, value, f"{kind} empty")
            if sum(map(len, texts)) > MAX_FORM_CHARACTERS:
                raise LingError(
                    f"{name} passes the limit of {MAX_FORM_CHARACTERS:,} characters. Shorten it."
                )

    def with_defaults(self, defaults: "SamplingParams") -> "SamplingParams":
        """Returns a copy in which the settings that were not given come from `defaults`."""
        unset = [name for name in MODEL_SETTINGS if isinstance(getattr(self, name), _Unset | None)]
        return replace(self, **{name: getattr(defaults, name) for name in unset})


@dataclass(frozen=True)
class TokenLogprobs:
    """A token's log-probability under the raw logits, before temperature, penalties or a schema."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest token ids, in order
    rank: int | None = field(default=None, compare=False)  # 1 for the likeliest token


def _checked_bias(bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping) or not all(_is_between(x, -100, 100) for x in bias.values()):
        _refuse("logit_bias", bias, "a map from token ids to numbers from -100 to 100")
    checked = {}
    for key, value in bias.items():
        is_id_as_text = isinstance(key, str) and key.isdecimal() and len(key) < 10  # as in JSON
        token = whole_number("a token id in logit_bias", int(key) if is_id_as_text else key, 0)
        checked[token] = value
    return checked


def whole_number(name: str, value: Any, least: int) -> int:
    """Returns `value` as an int, or raises a `LingError` that names the setting."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool) or value < least:
        _refuse(name, value, f"a whole number, {least} or more")
    return int(value)


def whole_number_up_to(name: str, value: int, most: int, why: str = "", least: int = 1) -> int:
    """Returns an option as an int, or refuses it. `why` follows the upper limit in the message."""
    if whole_number(name, value, least) > most:
        raise LingError(f"{name} is {value:,}, but it can be at most {most:,}{why}.")
    return int(value)


def _is_between(value: Any, least: float, most: float) -> bool:
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return is_number and least <= value <= most


def _refuse(name: str, value: object, wanted: str) -> None:
    raise LingError(f"{name} is {repr(value)[:80]}, but it must be {wanted}.")
