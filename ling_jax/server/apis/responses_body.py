"""Reads the requests of OpenAI's /v1/responses. Nothing is stored, so each holds its history."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ling_jax.llm.prompts import Conversation
from ling_jax.server.apis.body import (
    ANY_OBJECT,
    Items,
    Json,
    Length,
    Lenient,
    ReplyBody,
    Strict,
    Tools,
)
from ling_jax.server.apis.conversation import Transcript, function_tool, image_part, text_part
from ling_jax.server.errors import ApiError
from ling_jax.server.request import ReplyRequest


class TextPart(Lenient):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def as_part(self) -> Json:
        return text_part(self.text)


class RefusalPart(Lenient):
    type: Literal["refusal"]
    refusal: str

    def as_part(self) -> Json:
        return text_part(self.refusal)


class ImagePart(Lenient):
    type: Literal["input_image"]
    image_url: str

    def as_part(self) -> Json:
        return image_part(self.image_url)


def _as_parts(content: object) -> object:
    return [text_part(content)] if isinstance(content, str) else content


_Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]
_Content = Annotated[Items[_Part], BeforeValidator(_as_parts)]


class MessageItem(Lenient):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def add_to(self, transcript: Transcript) -> None:
        role = "system" if self.role == "developer" else self.role
        transcript.add(role, [part.as_part() for part in self.content])


class ReasoningItem(Lenient):
    type: Literal["reasoning"]
    content: Items[TextPart] | None = None
    summary: Items[TextPart] | None = None

    def add_to(self, transcript: Transcript) -> None:
        for part in self.content or self.summary or ():
            transcript.add_reasoning(part.text)


class CallItem(Lenient):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Any = None

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, self.name, self.arguments)


class ResultItem(Lenient):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, [part.as_part() for part in self.output])


def _as_items(given: object) -> object:
    """Text is the user's message, and an item with no type is a message."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


_Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type")]


class FunctionTool(Lenient):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamedChoice(Lenient):
    type: Literal["function"]
    name: str


class Reasoning(Lenient):
    """The reasoning is returned in full, whatever summary is asked for."""

    effort: str | None = None


class TextFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    body: Json | None = Field(None, alias="schema")


class TextOptions(Strict):
    format: TextFormat | None = None
    verbosity: str | None = None  # a hint that these models do not take


class ResponsesBody(ReplyBody):
    """The body of a request."""

    # The second limits only built-in tools, of which there are none.
    ignored = ReplyBody.ignored | {"stream_options", "max_tool_calls"}

    input: Annotated[Items[_Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    tools: Tools[FunctionTool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: Items[str] = Field([])
    chat_template_kwargs: Json | None = None
    previous_response_id: str | None = None

    def translate(self) -> ReplyRequest:
        if self.previous_response_id is not None:
            message = "This server stores no responses. Send the whole conversation in `input`."
            raise ApiError(400, message, param="previous_response_id")
        if "message.output_text.logprobs" in self.include:
            message = "This route gives no log-probabilities. Use /v1/chat/completions."
            raise ApiError(400, message, param="include")
        prompts = [self._conversation()]
        sampling = self._sampling(self._schema())
        return ReplyRequest(
            self.model, prompts, sampling, self.max_output_tokens, is_streamed=self.stream
        )

    def _conversation(self) -> Conversation:
        transcript = Transcript()
        if self.instructions:
            transcript.add("system", [text_part(self.instructions)])
        for item in self.input:
            item.add_to(transcript)
        tools = [function_tool(x.name, x.description, x.parameters, x.strict) for x in self.tools]
        choice = self.tool_choice
        return Conversation(
            transcript.finish(),
            tools or None,
            tool_choice=choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _schema(self) -> Json | None:
        given = self.text.format
        if given is None or given.type == "text":
            return None
        if given.type == "json_object":
            return ANY_OBJECT
        if given.body is None:
            raise ApiError(400, "`text.format` has no `schema`. Give one.", param="text")
        return given.body
