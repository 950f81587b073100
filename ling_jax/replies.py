"""Turns a prompt and its options into a sequence that the engine can run."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ling_jax.chat.detokeniser import Detokeniser
from ling_jax.chat.forms import Form, write_grammar
from ling_jax.chat.grammar import Grammar, Vocabulary
from ling_jax.chat.reply import ReplyParser
from ling_jax.chat.schema import lookup
from ling_jax.chat.template import check_tools, function_of
from ling_jax.engine.requests import Generation
from ling_jax.engine.sampler import Sampler
from ling_jax.errors import LingError
from ling_jax.prompts import Conversation, Prompt, PromptEncoder, as_conversation
from ling_jax.sampling import SamplingParams


class Replies:
    def __init__(self, encoder: PromptEncoder, seeds: np.random.SeedSequence) -> None:
        """`seeds` serve the replies that have none of their own."""
        self.encoder, self._assets, self._seeds = encoder, encoder.assets, seeds
        tokenizer, ids = encoder.assets.tokenizer, range(encoder.vocab_size)
        unknown = [token for token in ids if tokenizer and token not in tokenizer.known_ids]
        self._unknown_ids = np.array(unknown, np.int64)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.encoder.tokenizer, self.encoder.vocab_size, self._assets.stop_ids)

    def prepare(self, prompt: Prompt, params: SamplingParams, count: int = 1) -> list[Generation]:
        """`count` replies to one prompt. With a seed, the nth takes that seed plus n."""
        params, chat = params.with_defaults(self._assets.sampling), as_conversation(prompt)
        if outside := [x for x in params.logit_bias or () if x >= self.encoder.vocab_size]:
            raise LingError(f"logit_bias names the id {outside[0]}, which the model does not have.")
        form, is_enforced = _form(chat, params)
        ids = self.encoder.encode(prompt, reply_room=1)
        tokenizer = self.encoder.tokenizer if params.stop else self._assets.tokenizer
        ending = self.encoder.tokenizer.decode(ids[-16:]) if chat else ""
        thinking = ending.rstrip().endswith("<think>")
        source = write_grammar(form, thinking) if is_enforced else None
        if source and params.ignore_eos:
            raise LingError("A reply of a set form has to end. Leave out ignore_eos.")
        may_call = bool(form.tools) or not is_enforced
        stops_after_call = chat is not None and (
            not chat.parallel_tool_calls or isinstance(chat.tool_choice, Mapping)
        )
        own_stops = () if params.ignore_eos else self._assets.stop_ids

        def generation(number: int) -> Generation:
            seed = self._seeds.spawn(1)[0] if params.seed is None else params.seed + number
            grammar = Grammar(self.vocabulary, source) if source else None
            return Generation(
                list(ids),
                prefill_length=len(ids),
                prompt_length=len(ids),
                max_length=min(len(ids) + params.max_tokens, self.encoder.max_model_len),
                sampler=Sampler(
                    params, np.random.default_rng(seed), ids, self._unknown_ids, grammar
                ),
                stop_ids=frozenset((*own_stops, *params.stop_token_ids)),
                detokeniser=Detokeniser(tokenizer, params.stop) if tokenizer else None,
                parser=ReplyParser(thinking, form.tools, may_call) if chat else None,
                stops_after_call=stops_after_call,
            )

        return [generation(number) for number in range(count)]


def _form(chat: Conversation | None, params: SamplingParams) -> tuple[Form, bool]:
    """What the reply may be, and whether it takes a grammar to see to that."""
    form = Form(params.json_schema)
    if chat is None:
        return form, form.schema is not None
    check_tools(chat.tools)
    choice, tools = chat.tool_choice, chat.tools or ()
    if choice == "none":
        return form, form.schema is not None or bool(tools)
    if choice == "auto":
        is_strict = any(function_of(tool).get("strict") for tool in tools)
        return replace(form, tools=tools), form.schema is not None or is_strict
    if isinstance(choice, Mapping) and isinstance(name := lookup(choice, "function", "name"), str):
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
    return Form(None, tools, must_call=True), True
