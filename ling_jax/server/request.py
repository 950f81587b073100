"""The one kind of request that the service runs, whichever API it arrived through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ling_jax.llm.prompts import Conversation, Prompt, Thinking


@dataclass(frozen=True)
class ReplyRequest:
    """Asks for `n` replies to each of some prompts.

    Attributes:
        model: The model's name, if the request gives one.
        sampling: Arguments of `SamplingParams`, other than `max_tokens`.
        max_tokens: The request's own limit on a reply, which must fit in the context.
        default_max_tokens: The API's limit where the request has none. None fills the context.
    """

    model: str | None
    prompts: Sequence[Prompt]
    sampling: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    n: int = 1
    is_streamed: bool = False


def with_template_kwargs(chat: Conversation, defaults: Mapping[str, object]) -> Conversation:
    """Adds the server's `chat_template_kwargs`, and lifts out those that concern thinking.

    The request's own come first, then its API's parameters for thinking, and then the defaults.
    """
    own = chat.chat_template_kwargs or {}
    is_unsaid = chat.enable_thinking is Thinking.MODEL_DEFAULT and chat.reasoning_effort is None
    thinking = _thinking_in(own) or (_thinking_in(defaults) if is_unsaid else {})
    return replace(chat, **thinking, chat_template_kwargs={**defaults, **own})


def _thinking_in(variables: Mapping[str, object]) -> dict[str, Any]:
    """Returns fields of a `Conversation`. `thinking` and `thinking_effort` are Kimi's names."""
    fields = {
        "thinking": "enable_thinking",
        "enable_thinking": "enable_thinking",
        "thinking_effort": "reasoning_effort",
        "reasoning_effort": "reasoning_effort",
    }
    return {name: variables[key] for key, name in fields.items() if variables.get(key) is not None}
