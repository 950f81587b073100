"""Turns a prompt and its sampling parameters into requests that the engine can run."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ling_jax.chat.constraint import OutputConstraint, write_grammar
from ling_jax.chat.decoder import ReplyDecoder
from ling_jax.chat.detokeniser import Detokeniser
from ling_jax.chat.format import ReasoningState
from ling_jax.chat.grammar import Grammar, Vocabulary
from ling_jax.chat.markers import MarkerTracker
from ling_jax.chat.messages import check_tools, function_of
from ling_jax.chat.reply import ReplyParser
from ling_jax.chat.schema import lookup
from ling_jax.engine.requests import Generation
from ling_jax.engine.sampler import Sampler
from ling_jax.errors import LingError
from ling_jax.llm.images import EncodedPrompt
from ling_jax.llm.prompts import Conversation, Prompt, PromptEncoder, as_conversation
from ling_jax.sampling import SamplingParams

_ENDING_TOKENS = 16  # enough of a prompt's end to show whether it opens the reasoning


@dataclass(frozen=True)
class Request:
    """One reply in the making. The engine runs `generation`, and its text collects in `decoder`."""

    generation: Generation
    decoder: ReplyDecoder


class RequestBuilder:
    """Checks and encodes prompts, and gives each reply its sampler, grammar and decoder."""

    def __init__(self, encoder: PromptEncoder, seeds: np.random.SeedSequence) -> None:
        """Replies that have no seed of their own take one from `seeds`."""
        self.encoder = encoder
        self._assets = encoder.assets
        self._format = encoder.assets.chat_format
        self._seeds = seeds
        tokenizer = encoder.assets.tokenizer
        unknown = set(range(encoder.vocab_size)) - tokenizer.known_ids if tokenizer else set()
        self._unknown_ids = np.array(sorted(unknown), np.int64)
        spelt = tokenizer.vocabulary if tokenizer else {}
        self._markers = {spelt[tag]: tag for tag in self._format.markers if tag in spelt}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The bytes of the model's tokens, which grammars and log-probabilities need."""
        return Vocabulary(
            self.encoder.tokenizer, self.encoder.vocab_size, self._assets.stop_ids, self._markers
        )

    def build(self, prompt: Prompt, params: SamplingParams, count: int = 1) -> list[Request]:
        """Returns `count` requests for one prompt. With a seed, request n uses that seed plus n."""
        params = params.with_defaults(self._assets.sampling)
        self._check_logit_bias(params)
        chat = as_conversation(prompt)
        constraint = _output_constraint(chat, params)
        self._check_tool_support(constraint)
        encoded = self.encoder.prepare(prompt, reply_room=1, schema=constraint.schema)
        ids = encoded.token_ids

        state = self._format.reasoning_after(self._ending(ids)) if chat else ReasoningState.CLOSED
        grammar = None
        if self._needs_grammar(chat, constraint):
            grammar = write_grammar(constraint, self._format, state)
        if grammar and params.ignore_eos:
            raise LingError("A reply of a set form has to end. Leave out ignore_eos.")
        may_call = bool(constraint.tools) or grammar is None
        stops_after_call = chat is not None and _allows_one_call(chat)

        requests = []
        for number in range(count):
            parser = ReplyParser(self._format, state, constraint.tools, may_call) if chat else None
            detokeniser = self._detokeniser(ids, params, is_chat=chat is not None)
            markers = MarkerTracker(self._markers) if chat and self._markers else None
            decoder = ReplyDecoder(detokeniser, parser, stops_after_call, markers)
            sampler = self._sampler(ids, params, grammar, number)
            requests.append(Request(self._generation(encoded, sampler, decoder), decoder))
        return requests

    def _check_logit_bias(self, params: SamplingParams) -> None:
        for token in params.logit_bias or ():
            if token >= self.encoder.vocab_size:
                raise LingError(f"logit_bias names the id {token}, which the model does not have.")

    def _check_tool_support(self, constraint: OutputConstraint) -> None:
        """Refuses tools whose calls could not be parsed, since they would pass for an answer."""
        if constraint.tools and self._format.tool_syntax is None:
            raise LingError(
                f"Tool calls are not supported for {self.encoder.name}, because its chat format "
                "has no syntax for them. Leave out the tools, or set tool_choice to none. For "
                "structured output, give a JSON schema."
            )

    def _needs_grammar(self, chat: Conversation | None, constraint: OutputConstraint) -> bool:
        """Returns whether the constraint is enforced, and not merely asked for by the prompt."""
        if constraint.schema is not None or constraint.must_call:
            return True
        if chat is None or not chat.tools or self._format.tool_syntax is None:
            return False
        is_strict = any(function_of(tool).get("strict") for tool in chat.tools)
        return is_strict or chat.tool_choice == "none"

    def _ending(self, ids: list[int]) -> str:
        return self.encoder.tokenizer.decode(ids[-_ENDING_TOKENS:])

    def _detokeniser(
        self, ids: list[int], params: SamplingParams, is_chat: bool
    ) -> Detokeniser | None:
        if self._assets.tokenizer is None and not params.stop:
            return None
        tokenizer = self.encoder.tokenizer  # this refuses stop strings if there is no tokenizer
        has_text = any(token not in tokenizer.control_tokens for token in ids)
        return Detokeniser(tokenizer, params.stop, continues_text=has_text and not is_chat)

    def _sampler(
        self, ids: list[int], params: SamplingParams, grammar: str | None, number: int
    ) -> Sampler:
        seed = self._seeds.spawn(1)[0] if params.seed is None else params.seed + number
        token_filter = Grammar(self.vocabulary, grammar) if grammar else None
        return Sampler(params, np.random.default_rng(seed), ids, self._unknown_ids, token_filter)

    def _generation(
        self, prompt: EncodedPrompt, sampler: Sampler, decoder: ReplyDecoder
    ) -> Generation:
        ids = prompt.token_ids
        params = sampler.params
        stop_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_ids |= self._assets.stop_ids
        return Generation(
            list(ids),
            prefill_length=len(ids),
            prompt_length=len(ids),
            max_length=min(len(ids) + params.max_tokens, self.encoder.max_model_len),
            images=prompt.images,
            sampler=sampler,
            stop_ids=stop_ids,
            listener=decoder,
        )


def _allows_one_call(chat: Conversation) -> bool:
    return not chat.parallel_tool_calls or isinstance(chat.tool_choice, Mapping)


def _output_constraint(chat: Conversation | None, params: SamplingParams) -> OutputConstraint:
    """Returns what the JSON schema, the tools and `tool_choice` allow the reply to be."""
    if chat is None:
        return OutputConstraint(params.json_schema)
    check_tools(chat.tools)
    choice = chat.tool_choice
    tools = chat.tools or ()
    if choice == "none":
        return OutputConstraint(params.json_schema)
    if choice == "auto":
        return OutputConstraint(params.json_schema, tools)
    name = lookup(choice, "function", "name")
    if isinstance(name, str):
        tools = [tool for tool in tools if function_of(tool)["name"] == name]
        if not tools:
            raise LingError(f"tool_choice names {name!r:.60}, which is not in tools. Add it there.")
    elif choice != "required":
        raise LingError(
            f"tool_choice is {choice!r:.60}. Give auto, none, required, or "
            '{"type": "function", "function": {"name": ...}}.'
        )
    if not tools:
        raise LingError("tool_choice is required, but there are no tools. Give some.")
    return OutputConstraint(tools=tools, must_call=True)
