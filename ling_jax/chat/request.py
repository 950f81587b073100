"""What a prompt is written from, and the segments of text that it is written as."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from ling_jax.chat.messages import ImagePart, Message, Tool, ToolChoice
from ling_jax.chat.schema import Schema
from ling_jax.errors import LingError

# Returns the width and height of the image in a message's part.
ImageMeasurer = Callable[[ImagePart], tuple[int, int]]


def refuse_image(part: ImagePart) -> NoReturn:
    """Stands in for measuring or writing an image, where the model takes none."""
    raise LingError("A message has an image, and the model reads only text. Leave the image out.")


@dataclass(frozen=True)
class ChatRequest:
    """A conversation, and all that its next reply is asked to be.

    Attributes:
        thinking: Whether the model should reason. None leaves that to the chat format.
        effort: How much it should reason. None leaves that to the chat format.
        schema: The JSON Schema that the reply must fit.
        measure_image: Is called once for each image, in the order that the prompt has them. That
            need not be the order of the messages, since a format may sort tool results.
        add_generation_prompt: End with the start of a new turn for the assistant.
        continue_final_message: End inside the last message instead, after its content.
        variables: More variables for the template.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] | None = None
    tool_choice: ToolChoice = "auto"
    thinking: bool | None = None
    effort: str | None = None
    schema: Schema | None = None
    measure_image: ImageMeasurer = refuse_image
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, object] = field(default_factory=dict)


class Segment(NamedTuple):
    """A piece of a prompt that is tokenized alone. Only in markup is a special token recognised."""

    text: str
    is_markup: bool = False


# Returns the markup that stands for an image in a prompt.
ImageWriter = Callable[[ImagePart], str]
# Writes a prompt for a format that has no Jinja template. The request's messages are normalised.
Renderer = Callable[[ChatRequest, ImageWriter], list[Segment]]
