"""Turns a prompt and its sampling parameters into requests that the engine can run."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ling_jax.chat.constraint import OutputConstraint
from ling_jax.chat.decoder import ReplyDecoder
from ling_jax.chat.detokeniser import Detokeniser
from ling_jax.chat.enforcement import compile_constraint
from ling_jax.chat.format import ReasoningState
from ling_jax.chat.grammar import Vocabulary
from ling_jax.chat.markers import MarkerTracker
from ling_jax.chat.messages import check_tools, function_of, normalise_messages
from ling_jax.chat.reply import ReplyParser
from ling_jax.chat.schema import lookup
from ling_jax.checkpoint.assets import Assets
from ling_jax.engine.requests import Generation, ScoredGeneration
from ling_jax.engine.sampler import Sampler
from ling_jax.errors import LingError
from ling_jax.llm.images import EncodedPrompt
from ling_jax.llm.prompts import Conversation, Prompt, PromptEncoder, as_conversation
from ling_jax.llm.request import Request
from ling_jax.sampling import SamplingParams

_ENDING_TOKENS = 16  # enough of a prompt's end to show whether it opens the reasoning


class RequestBuilder:
    """Checks and encodes prompts, and gives each reply its sampler, grammar and decoder."""

    def __init__(self, encoder: PromptEncoder, seeds: np.random.SeedSequence) -> None:
        """Replies that have no seed of their own take one from `seeds`."""
        self.encoder = encoder
        self._assets = encoder.assets
        self._format = encoder.assets.chat_format
        self._seeds = seeds
        tokenizer = encoder.assets.tokenizer
        self._unknown_ids = encoder.assets.unknown_ids(encoder.vocab_size)
        spelt = tokenizer.vocabulary if tokenizer else {}
        self._markers = {spelt[tag]: tag for tag in self._format.markers if tag in spelt}

    def with_changes(self, assets: Assets | None, seed: int | None) -> "RequestBuilder":
        """Returns a builder that has other assets or another seed, where they are given."""
        if assets is None and seed is None:
            return self
        seeds = self._seeds if seed is None else np.random.SeedSequence(seed)
        return RequestBuilder(replace(self.encoder, assets=assets or self._assets), seeds)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The bytes of the model's tokens, which grammars and log-probabilities need."""
        return Vocabulary(
            self.encoder.tokenizer, self.encoder.vocab_size, self._assets.stop_ids, self._markers
        )

    def build(
        self,
        prompt: Prompt,
        params: SamplingParams,
        count: int = 1,
        streams_arguments: bool = False,
    ) -> list[Request]:
        """Returns `count` requests for one prompt. With a seed, request n uses that seed plus n.

        `streams_arguments` adds the parts that give out a tool call while it is being written.
        """
        params = params.with_defaults(self._assets.sampling)
        self._check_logit_bias(params)
        chat = as_conversation(prompt)
        constraint = _output_constraint(chat, params)
        self._check_tool_support(constraint)
        reply_room = min(params.max_tokens, 1)
        encoded = self.encoder.prepare(prompt, reply_room, constraint.schema)
        ids = encoded.token_ids

        state = self._reasoning_state(chat, ids)
        grammar = None
        if self._needs_grammar(chat, constraint):
            if params.ignore_eos:
                raise LingError("A reply of a set form has to end. Leave out ignore_eos.")
            grammar = compile_constraint(constraint, self._format, state, self.vocabulary)
        is_new_turn = chat is not None and not chat.continue_final_message
        new_parser = partial(
            ReplyParser,
            self._format,
            state,
            constraint.tools,
            may_call=bool(constraint.tools) or grammar is None,
            is_enforced=grammar is not None,
            streams_arguments=streams_arguments,
            continues_text=not is_new_turn,
        )
        stops_after_call = chat is not None and _allows_one_call(chat)
        stop_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_ids |= self._assets.stop_ids

        requests = []
        for number in range(count):
            detokeniser = self._detokeniser(ids, params, is_new_turn)
            markers = MarkerTracker(self._markers) if chat and self._markers else None
            parser = new_parser() if chat else None
            decoder = ReplyDecoder(detokeniser, parser, stops_after_call, markers)
            seed = self._seeds.spawn(1)[0] if params.seed is None else params.seed + number
            random = np.random.default_rng(seed)
            token_filter = grammar.copy() if grammar else None
            sampler = Sampler(params, random, ids, self._unknown_ids, token_filter, stop_ids)
            requests.append(Request(self._generation(encoded, sampler, stop_ids), decoder))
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
        if constraint.limits_content or constraint.must_call:
            return True
        if chat is None or not chat.tools or self._format.tool_syntax is None:
            return False
        is_strict = any(function_of(tool).get("strict") for tool in chat.tools)
        return is_strict or chat.tool_choice == "none"

    def _reasoning_state(self, chat: Conversation | None, ids: list[int]) -> ReasoningState:
        reasoning = self._format.reasoning
        if chat is None or reasoning is None:
            return ReasoningState.CLOSED
        if not chat.continue_final_message:
            return self._format.reasoning_after(
                self.encoder.tokenizer.decode(ids[-_ENDING_TOKENS:])
            )
        [final] = normalise_messages(chat.messages[-1:])
        text = "".join(part for part in final["content"] if isinstance(part, str))
        is_open = text.rfind(reasoning.opening) > text.rfind(reasoning.closing)
        return ReasoningState.OPEN if is_open and not self._markers else ReasoningState.CLOSED

    def _detokeniser(
        self, ids: list[int], params: SamplingParams, is_new_turn: bool
    ) -> Detokeniser | None:
        if self._assets.tokenizer is None and not params.stop:
            return None
        tokenizer = self.encoder.tokenizer  # this refuses stop strings if there is no tokenizer
        has_text = any(token not in tokenizer.control_tokens for token in ids)
        return Detokeniser(tokenizer, params.stop, has_text and not is_new_turn, params.min_tokens)

    def _generation(
        self, prompt: EncodedPrompt, sampler: Sampler, stop_ids: frozenset[int]
    ) -> Generation:
        ids = prompt.token_ids
        params = sampler.params
        kind = Generation if params.prompt_logprobs is None else ScoredGeneration
        return kind(
            list(ids),
            prefill_length=len(ids),
            prompt_length=len(ids),
            max_length=min(len(ids) + params.max_tokens, self.encoder.max_model_len),
            images=prompt.images,
            sampler=sampler,
            stop_ids=stop_ids,
        )


def _allows_one_call(chat: Conversation) -> bool:
    return not chat.parallel_tool_calls or isinstance(chat.tool_choice, Mapping)


def _output_constraint(chat: Conversation | None, params: SamplingParams) -> OutputConstraint:
    """Returns what the sampling parameters, the tools and `tool_choice` allow the reply to be."""
    content = OutputConstraint(
        params.json_schema, regex=params.regex, choice=params.choice, grammar=params.grammar
    )
    if chat is None:
        return content
    check_tools(chat.tools)
    choice = chat.tool_choice
    tools = chat.tools or ()
    if choice == "none":
        return content
    if choice == "auto":
        return replace(content, tools=tools)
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
