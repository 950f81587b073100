"""OpenAI's /v1/completions."""

import codecs
from itertools import islice
from typing import Any

from ling_jax.llm.request_builder import RequestBuilder
from ling_jax.sampling import TokenLogprobs
from ling_jax.server.apis.body import Json, Top
from ling_jax.server.apis.choices import ChoicesBody, ChoicesWriter
from ling_jax.server.errors import ApiError
from ling_jax.server.request import ReplyRequest
from ling_jax.server.worker import Job, Update

_DEFAULT_MAX_TOKENS = 16  # as at OpenAI


class CompletionBody(ChoicesBody):
    """The body of a request."""

    neutral = {**ChoicesBody.neutral, "add_special_tokens": True}  # noqa: RUF012

    prompt: Any  # the encoder says what is wrong with it
    logprobs: Top | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[str | list[int]]:
        """The prompt, or each of a batch."""
        given = self.prompt
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        return given if is_batch else [given]

    def translate(self) -> ReplyRequest:
        self._check_prompt_logprobs()
        for prompt in self.prompts:
            is_ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
            if not is_ids and not isinstance(prompt, str):
                message = "`prompt` must be text, a list of token ids, or a list of those."
                raise ApiError(400, message, param="prompt")
        # A request for no tokens runs as one that only scores its prompt.
        tops = [self.prompt_logprobs, self.logprobs if self.echo else None]
        scored = max(
            (x for x in tops if x is not None), default=0 if self.max_tokens == 0 else None
        )
        sampling = self._sampling(self._schema(), logprobs=self.logprobs, prompt_logprobs=scored)
        return ReplyRequest(
            self.model,
            self.prompts,
            sampling,
            self.max_tokens,
            _DEFAULT_MAX_TOKENS,
            self.n,
            self.stream,
        )


class _Offsets:
    """Counts the characters before each token of a choice. A character may span several tokens."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def advance(self, token: bytes) -> int:
        """Returns the token's offset, and moves past it."""
        offset = self._length
        self._length += len(self._decoder.decode(token))
        return offset


class CompletionWriter(ChoicesWriter[CompletionBody]):
    """Writes the response."""

    id_prefix = "cmpl-"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(
        self, body: CompletionBody, job: Job, builder: RequestBuilder, model_name: str
    ) -> None:
        super().__init__(body, job, builder, model_name)
        texts = [self._prompt_text(prompt) for prompt in body.prompts if body.echo]
        # A choice's echo is removed once it has been written.
        self._echoes = dict(enumerate(text for text in texts for _ in range(body.n)))
        self._offsets = [_Offsets() for _ in job.generations]

    def _choice(self, update: Update, is_whole: bool) -> Json:
        choice = super()._choice(update, is_whole)
        self._echoes.pop(update.choice, None)
        return choice | self._prompt_fields(update.choice) if is_whole else choice

    def _text(self, update: Update, is_whole: bool) -> Json:
        echo = self._echoes.get(update.choice, "")
        return {"text": echo + "".join(piece.text for piece in update.pieces)}

    def _logprobs(self, update: Update) -> Json:
        generation = self._job.generations[update.choice]
        rows: list[tuple[int, TokenLogprobs | None]] = []
        scored = [piece.logprobs for piece in update.pieces]
        if update.choice in self._echoes:
            rows.append((generation.token_ids[0], None))  # nothing predicts the first token
            scored[:0] = self._prompt_logprobs(update.choice)
        # An evaluation harness asks for one token after an echo, and drops the last entry unseen.
        has_stop_id = self._job.requests[update.choice].stop_id is not None
        if self._body.echo and update.finish_reason and has_stop_id:
            scored.append(generation.stop_logprobs)
        rows += [(x.token_id, x) for x in scored if x]
        return {
            "tokens": [self._token_name(token) for token, _ in rows],
            "token_logprobs": [x and x.logprob for _, x in rows],
            "top_logprobs": [x and self._top(x) for _, x in rows],
            "text_offset": [self._offset(update.choice, token) for token, _ in rows],
        }

    def _top(self, scored: TokenLogprobs) -> dict[str, float]:
        top = dict(islice(scored.top.items(), self._body.logprobs))
        top[scored.token_id] = scored.logprob
        return {self._token_name(token): logprob for token, logprob in top.items()}

    def _offset(self, choice: int, token: int) -> int:
        tokenizer = self._builder.encoder.assets.tokenizer
        control = tokenizer.control_tokens.get(token) if tokenizer else None
        # An echo does not show the special tokens that the tokenizer added.
        is_hidden = control and choice in self._echoes and control not in self._echoes[choice]
        return self._offsets[choice].advance(b"" if is_hidden else self._token_bytes(token))

    def _token_name(self, token: int) -> str:
        """Returns a token's text as a key. Parts of a character are escaped, to keep them apart."""
        data = self._token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _prompt_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        tokenizer = self._builder.encoder.assets.tokenizer
        return tokenizer.decode(prompt) if tokenizer else ""
