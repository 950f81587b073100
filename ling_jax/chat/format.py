"""A chat format holds a model family's conventions that its checkpoints' files do not state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ling_jax.chat.messages import Message
from ling_jax.chat.request import Renderer
from ling_jax.chat.tool_calls.syntax import ToolSyntax
from ling_jax.sampling import MODEL_SETTINGS


class ReasoningState(Enum):
    """The state of the reasoning at the first token of a reply."""

    OPEN = auto()  # the prompt has opened it, so the reply starts inside it
    OPTIONAL = auto()  # the reply may open it, before any other text
    CLOSED = auto()  # the reply has none


@dataclass(frozen=True)
class Reasoning:
    """How a family marks the reasoning that comes before an answer.

    Attributes:
        opening, closing: The tags around the reasoning.
        opened_by_model: The model may write the opening tag. Otherwise only a prompt does.
        ended_by_call: A tool call ends reasoning that is still open. Otherwise a call's tag is
            ordinary text there.
    """

    opening: str = "<think>"
    closing: str = "</think>"
    opened_by_model: bool = False
    ended_by_call: bool = False


@dataclass(frozen=True)
class Frame:
    """The tags of a format that wraps a reply's content. `Frame()` has none.

    Attributes:
        opening, closing: The tags around the content, which come before any tool calls. A prompt
            that does not open the reasoning writes the first.
        ending: The last tag of the reply.
    """

    opening: str = ""
    closing: str = ""
    ending: str = ""


@dataclass(frozen=True)
class SamplingDefaults:
    """The sampling settings that apply where generation_config.json gives none.

    The default values are those of transformers.

    Attributes:
        do_sample: If false, a request that gives no temperature is greedy.
        read_from_checkpoint: The fields of `SamplingParams` that generation_config.json may set.
    """

    do_sample: bool = False
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 50
    read_from_checkpoint: tuple[str, ...] = MODEL_SETTINGS


@dataclass(frozen=True)
class ChatFormat:
    """How a family's conversations are written. `ChatFormat()` has no reasoning and no tool calls.

    Attributes:
        end_tokens: Tokens that end a turn, besides those that the checkpoint's files name.
        reserved_strings: Strings that structure a prompt. Like the tokenizer's special tokens,
            they are tokenized as plain text when a message quotes them.
        reply_tags: Tokens that structure a reply. They are decoded even if they are special.
        reasoning: How reasoning is marked, or None if the family does not reason.
        tool_syntax: How tool calls are written, or None if they cannot be parsed.
        sampling: The default sampling settings.
        thinks_by_default: Whether a request that does not say gets reasoning. None leaves that to
            the checkpoint's template.
        efforts: The values of `reasoning_effort` that the renderer takes.
        renderer: Writes the prompt, for a family whose checkpoints have no template.
        prepare_history: Rewrites the normalised messages before the template sees them.
        image_placeholder: What stands for an image in a prompt, with one padding token. It may
            hold `{width}` and `{height}`. It is empty if the family takes no images.
        frame: The tags around a reply's content.
        markers: The reply tags that count only when written as their own token. Ordinary tokens
            that spell one are text. Where there are any, every tag must start with one.
        split_pattern: The regular expression that splits text for a tiktoken.model, which does
            not hold it. It is empty if the family's checkpoints have no such file.
    """

    end_tokens: tuple[str, ...] = ()
    reserved_strings: tuple[str, ...] = ()
    reply_tags: tuple[str, ...] = ()
    reasoning: Reasoning | None = None
    tool_syntax: ToolSyntax | None = None
    sampling: SamplingDefaults = SamplingDefaults()
    thinks_by_default: bool | None = True
    efforts: tuple[str, ...] = ()
    renderer: Renderer | None = None
    prepare_history: Callable[[Sequence[Message]], list[Message]] | None = None
    image_placeholder: str = ""
    frame: Frame = Frame()
    markers: tuple[str, ...] = ()
    split_pattern: str = ""

    def reasoning_after(self, prompt_ending: str) -> ReasoningState:
        """Returns the state in which a chat prompt leaves the reasoning, given its last text."""
        if self.reasoning is None:
            return ReasoningState.CLOSED
        ending = prompt_ending.rstrip()
        if ending.endswith(self.reasoning.opening):
            return ReasoningState.OPEN
        if self.reasoning.opened_by_model and not ending.endswith(self.reasoning.closing):
            return ReasoningState.OPTIONAL
        return ReasoningState.CLOSED
