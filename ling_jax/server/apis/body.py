"""What the bodies of all requests share: how they are validated, and their sampling parameters."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from ling_jax.errors import LingError
from ling_jax.files import parse_json
from ling_jax.sampling import MAX_LOGPROBS
from ling_jax.server.errors import ApiError
from ling_jax.server.request import ReplyRequest
from ling_jax.server.settings import MAX_BIASES, MAX_STOP_IDS, MAX_STOP_LENGTH, MAX_STOPS, MAX_TOOLS

_T = TypeVar("_T")
Json = dict[str, Any]
Items = Annotated[list[_T], Field(fail_fast=True)]
Tools = Annotated[list[_T], Field(max_length=MAX_TOOLS, fail_fast=True)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Length = Annotated[int, Field(ge=1)]
ANY_OBJECT = {"type": "object"}
_UNSUPPORTED = "it is not supported. Leave it out"


class Strict(BaseModel):
    """An object that refuses unknown keys, since one of them might change the reply."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class Lenient(BaseModel):
    """An object that passes over unknown keys, such as those that a client copies from a reply."""

    model_config = ConfigDict(strict=True, frozen=True)


class Body(Strict):
    """The body of a request.

    Attributes:
        ignored: The parameters that cannot change a reply.
        neutral: Parameters that are not supported, with the value that asks for nothing.
    """

    ignored: ClassVar[frozenset[str]] = frozenset(
        "cache_control client_metadata guided_decoding_backend metadata prompt_cache_key "
        "prompt_cache_options prompt_cache_retention request_id safety_identifier service_tier "
        "store user".split()
    )
    neutral: ClassVar[Mapping[str, JsonValue]] = {
        "add_generation_prompt": True,
        "background": False,
        "best_of": 1,
        "continue_final_message": False,
        "echo": False,
        "include_stop_str_in_output": False,
        "length_penalty": 1,
        "modalities": ["text"],
        "priority": 0,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "suffix": "",
        "top_logprobs": 0,
        "truncation": "disabled",
        "use_beam_search": False,
    }

    model: str | None = None

    @classmethod
    def read(cls, given: Json) -> Self:
        """Validates a parsed body. A null is the same as leaving the parameter out."""
        known = cls.model_fields
        asked = {}
        for key, value in given.items():
            is_neutral = key not in known and value == cls.neutral.get(key)
            if value is None or key in cls.ignored or is_neutral:
                continue
            if key not in known:
                raise ApiError(400, f"`{key:.60}`: {_UNSUPPORTED}.", param=key[:60])
            asked[key] = value
        try:
            return cls.model_validate(asked)
        except ValidationError as errors:
            raise _refusal(errors) from None


def _refusal(errors: ValidationError) -> ApiError:
    # Of a union's branches, the one that got furthest is the one that was meant.
    found = errors.errors(include_input=False, include_url=False)
    error = max(
        (x for x in found if x["loc"][:1] == found[0]["loc"][:1]), key=lambda x: len(x["loc"])
    )
    # A part with brackets names such a branch, which means nothing to the client.
    path = [f"{part!s:.60}" for part in error["loc"] if "[" not in str(part)]
    problem = f"{error['msg']:.300}".removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        problem = _UNSUPPORTED
    message = f"`{'.'.join(path) or 'body'}`: {problem}."
    return ApiError(400, message, param=path[0] if path else None)


def _few_biases(biases: object) -> object:
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"it has {len(biases):,} tokens, and the limit is {MAX_BIASES:,}")
    return biases


class StructuredOutputs(Strict):
    """vLLM's `structured_outputs`. White space is always bounded, and there is one backend."""

    schema_: Json | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None
    disable_fallback: bool | None = None
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None
    structural_tag: None = None


class Sampling(Strict):
    """The parameters that have the names of `SamplingParams`' own, which checks their ranges."""

    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float] | None, BeforeValidator(_few_biases)] = None
    stop: Stops | Stop = []
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_STOP_IDS)] = []
    ignore_eos: bool = False
    min_tokens: int = 0


class ReplyBody(Body, Sampling):
    """The body of a request for replies. Every API takes vLLM's extra parameters."""

    stream: bool = False
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def translate(self) -> ReplyRequest:
        """Returns what the body asks for."""
        raise NotImplementedError

    def _sampling(self, schema: Json | None, **more: object) -> Json:
        """Returns arguments for `SamplingParams`. `schema` is the API's own parameter."""
        values = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if self.seed is not None:
            values["seed"] = self.seed % 2**64
        return values | self._form(schema) | more

    def _form(self, schema: Json | None) -> Json:
        outputs = self.structured_outputs
        any_object = ANY_OBJECT if outputs.json_object else None
        spellings: dict[str, tuple[object, ...]] = {
            "json_schema": (schema, outputs.schema_, any_object, self.guided_json),
            "regex": (outputs.regex, self.guided_regex),
            "choice": (outputs.choice, self.guided_choice),
            "grammar": (outputs.grammar, self.guided_grammar),
        }
        given = [(name, x) for name, values in spellings.items() for x in values if x is not None]
        if len(given) > 1:
            raise LingError("The request gives its reply more than one form. Keep only one.")
        form = dict(given)
        if isinstance(text := form.get("json_schema"), str):
            form["json_schema"] = parse_json(text, "The JSON schema")
        return form
