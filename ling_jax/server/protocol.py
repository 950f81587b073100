"""Validates the bodies of requests, and turns them into prompts and sampling parameters."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from ling_jax.llm.prompts import Conversation, Prompt, Thinking
from ling_jax.sampling import MAX_LOGPROBS, SamplingParams
from ling_jax.server.errors import ApiError
from ling_jax.server.settings import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS

# These parameters cannot change a reply.
_IGNORED = frozenset(
    "user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention "
    "request_id".split()
)
# These parameters are not supported, but clients send them with the values that ask for nothing.
_NEUTRAL: dict[str, JsonValue] = {
    "add_generation_prompt": True,
    "best_of": 1,
    "continue_final_message": False,
    "echo": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "modalities": ["text"],
    "priority": 0,
    "skip_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
}
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Length = Annotated[int, Field(ge=1)]


class _Strict(BaseModel):
    """A model that refuses unknown parameters, since one of them might change the reply."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(_Strict):
    body: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it is enforced either way


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class TemplateOptions(_Strict):
    """The `chat_template_kwargs`. `thinking` and `thinking_effort` are Kimi's names."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    thinking_effort: str | None = None


class Body(_Strict):
    """The parameters that both routes take. `SamplingParams` checks the ranges of its own."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_tokens: Length | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] | Stop = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        """Validates a parsed body. A null is the same as leaving the parameter out."""

        def asks_nothing(key: str, value: JsonValue) -> bool:
            is_neutral = key not in cls.model_fields and value == _NEUTRAL.get(key)
            return value is None or key in _IGNORED or is_neutral

        asked = {key: value for key, value in given.items() if not asks_nothing(key, value)}
        try:
            return cls.model_validate(asked)
        except ValidationError as errors:
            error = errors.errors(include_input=False, include_url=False)[0]
        # A part with brackets names a branch of a union, which means nothing to the client.
        path = [f"{part!s:.60}" for part in error["loc"] if "[" not in str(part)]
        problem = "it is not supported. Leave it out" if error["type"] == "extra_forbidden" else ""
        message = f"`{'.'.join(path) or 'body'}`: {problem or error['msg']}."
        raise ApiError(400, message, param=path[0] if path else None)

    @property
    def prompts(self) -> list[Prompt]:
        """The prompts that the request asks replies to."""
        raise NotImplementedError

    @property
    def asked_tokens(self) -> int | None:
        """The request's own limit on a reply's tokens, if it sets one."""
        return self.max_tokens

    def sampling(self, most_tokens: int) -> SamplingParams:
        """Returns the sampling parameters. `most_tokens` applies if the request sets no limit."""
        shared = {field.name for field in fields(SamplingParams)} & Body.model_fields.keys()
        values = self.model_dump(include=shared, exclude_none=True)
        values["max_tokens"] = self.asked_tokens or self._default_tokens(most_tokens)
        if self.seed is not None:
            values["seed"] = self.seed % 2**64
        return SamplingParams(**values, logprobs=self._top_logprobs(), json_schema=self._schema())

    def _default_tokens(self, most: int) -> int:
        return most

    def _top_logprobs(self) -> int | None:
        raise NotImplementedError

    def _schema(self) -> dict[str, Any] | None:
        kind = self.response_format.type
        given = self.response_format.json_schema
        if (kind == "json_schema") != (given is not None):
            message = "`response_format` takes a `json_schema` if that is its type, and only then."
            raise ApiError(400, message, param="response_format")
        if given:
            return given.body
        return {"type": "object"} if kind == "json_object" else None


class ChatBody(Body):
    """The body of a request to /v1/chat/completions."""

    messages: list[dict[str, Any]]
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    reasoning_effort: str | None = None  # `none`, or one of the chat format's levels

    @property
    def prompts(self) -> list[Prompt]:
        if any(tool.get("type", "function") != "function" for tool in self.tools or ()):
            raise ApiError(400, "Only tools of the type `function` are supported.", param="tools")
        options = self.chat_template_kwargs
        effort = options.thinking_effort or self.reasoning_effort
        asked = options.thinking if options.enable_thinking is None else options.enable_thinking
        default = False if effort == "none" else Thinking.MODEL_DEFAULT
        conversation = Conversation(
            [_for_template(message) for message in self.messages],
            self.tools,
            default if asked is None else asked,
            self.tool_choice,
            self.parallel_tool_calls,
            None if effort == "none" else effort,
        )
        return [conversation]

    @property
    def asked_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None


class CompletionBody(Body):
    """The body of a request to /v1/completions."""

    prompt: Any  # the encoder says what is wrong with it
    logprobs: Top | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Prompt]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if is_batch else [given]
        for prompt in prompts:
            is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
            if not is_ids and not isinstance(prompt, str):
                message = "`prompt` must be text, a list of token ids, or a list of those."
                raise ApiError(400, message, param="prompt")
        return prompts

    def _default_tokens(self, most: int) -> int:
        return min(16, most)  # as at OpenAI

    def _top_logprobs(self) -> int | None:
        if self.echo and self.logprobs is not None:
            message = "A prompt's own logprobs are not supported. Leave out `echo` or `logprobs`."
            raise ApiError(400, message, param="echo")
        return self.logprobs


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """Renames the `developer` role and the `reasoning` key to the names that templates know."""
    if message.get("role") == "developer":
        return {**message, "role": "system"}
    if "reasoning" in message:
        return {"reasoning_content": message["reasoning"], **message}
    return message
