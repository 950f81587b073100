"""Reads the requests of Anthropic's /v1/messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ling_jax.llm.prompts import Conversation
from ling_jax.server.apis.body import Items, Json, Length, Lenient, ReplyBody, Stops, Strict, Tools
from ling_jax.server.apis.conversation import Transcript, function_tool, image_part, text_part
from ling_jax.server.errors import ApiError
from ling_jax.server.request import ReplyRequest

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class TextBlock(Lenient):
    type: Literal["text"]
    text: str

    def as_part(self) -> Json:
        return text_part(self.text)


class ImageSource(Lenient):
    type: Literal["base64"]  # the server fetches nothing
    media_type: str
    data: str


class ImageBlock(Lenient):
    type: Literal["image"]
    source: ImageSource

    def as_part(self) -> Json:
        return image_part(f"data:{self.source.media_type};base64,{self.source.data}")


class DocumentSource(Lenient):
    type: Literal["text"]
    data: str


class DocumentBlock(Lenient):
    type: Literal["document"]
    source: DocumentSource

    def as_part(self) -> Json:
        return text_part(self.source.data)


def _as_blocks(content: object) -> object:
    return [text_part(content)] if isinstance(content, str) else content


_Shown = Annotated[TextBlock | ImageBlock | DocumentBlock, Field(discriminator="type")]


class ThinkingBlock(Lenient):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class ToolResultBlock(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_Shown] | None, BeforeValidator(_as_blocks)] = None


_Block = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class Message(Lenient):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[_Block], BeforeValidator(_as_blocks)]

    def add_to(self, transcript: Transcript) -> None:
        """Each tool result becomes a message of its own, before the rest of the user's turn."""
        parts = []
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                transcript.add_result(block.tool_use_id, [x.as_part() for x in block.content or ()])
            elif isinstance(block, ToolUseBlock):
                transcript.add_call(block.id, block.name, block.input)
            elif isinstance(block, ThinkingBlock):
                transcript.add_reasoning(block.thinking)
            else:
                parts.append(block.as_part())
        if parts or not self.content:
            transcript.add(self.role, parts)


class Tool(Lenient):
    type: Literal["custom"] | None = None  # other types are run or defined by Anthropic's servers
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Lenient):
    """Only `max_tokens` limits the reasoning, whatever budget is given."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    body: Json = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(ReplyBody):
    """The body of a request to /v1/messages/count_tokens."""

    # `context_management` lets a server drop old turns to save tokens. This one keeps them all.
    ignored = ReplyBody.ignored | {"context_management", "diagnostics", "inference_geo", "speed"}

    messages: Items[Message]
    system: Annotated[Items[TextBlock], BeforeValidator(_as_blocks)] = Field([])
    max_tokens: Length | None = None
    stop_sequences: Stops | None = None
    tools: Tools[Tool] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    chat_template_kwargs: Json | None = None

    def translate(self) -> ReplyRequest:
        form = self.output_config.format or self.output_format
        sampling = self._sampling(
            form.body if form else None, stop=self.stop_sequences or self.stop
        )
        prompts = [self._conversation()]
        return ReplyRequest(self.model, prompts, sampling, self.max_tokens, is_streamed=self.stream)

    def _conversation(self) -> Conversation:
        if not self.messages:
            raise ApiError(400, "`messages` is empty. Give at least one.", param="messages")
        transcript = Transcript()
        if any(block.text for block in self.system):
            transcript.add("system", [block.as_part() for block in self.system])
        for message in self.messages:
            message.add_to(transcript)
        tools = [function_tool(x.name, x.description, x.input_schema, x.strict) for x in self.tools]
        choice = self.tool_choice
        return Conversation(
            transcript.finish(),
            tools or None,
            self._thinking(),
            _TOOL_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            continue_final_message=self.messages[-1].role == "assistant",
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _thinking(self) -> bool:
        """In this API, a request that does not ask for thinking gets none."""
        return self.thinking is not None and self.thinking.type != "disabled"


class MessagesBody(CountTokensBody):
    """The body of a request to /v1/messages."""

    max_tokens: Length
