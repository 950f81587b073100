"""vLLM's /tokenize and /detokenize."""

from typing import Annotated

from pydantic import Field

from ling_jax.server.apis.body import Body, Items, Json
from ling_jax.server.apis.chat_completions import ChatPrompt
from ling_jax.server.request import ReplyRequest
from ling_jax.server.service import Service
from ling_jax.server.settings import MAX_COUNTED_TOKENS


class TextBody(Body):
    """The body of a request to tokenize raw text."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class MessagesBody(Body, ChatPrompt):
    """The body of a request to tokenize a chat's prompt."""

    neutral = {"add_special_tokens": False}  # noqa: RUF012

    return_token_strs: bool = False


class TokensBody(Body):
    """The body of a request to /detokenize."""

    tokens: Annotated[Items[int], Field(max_length=MAX_COUNTED_TOKENS)]


def tokenize(service: Service, given: Json) -> Json:
    """Returns the ids that a prompt would be given, even if they are too many for the context."""
    encoder = service.counting_encoder
    body = (TextBody if given.get("messages") is None else MessagesBody).read(given)
    if isinstance(body, TextBody):
        service.check_model(body.model)
        ids = encoder.encode_text(body.prompt, body.add_special_tokens)
    else:
        ids = service.encode(ReplyRequest(body.model, [body.conversation()]))
    spellings = None
    if body.return_token_strs:
        spelling_of = {token: encoder.tokenizer.spelling(token) for token in set(ids)}
        spellings = [spelling_of[token] for token in ids]
    context = service.engine.limits.max_model_len
    return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": spellings}


def detokenize(service: Service, given: Json) -> Json:
    """Returns the text of some ids, with that of their special tokens."""
    body = TokensBody.read(given)
    service.check_model(body.model)
    encoder = service.counting_encoder
    ids = encoder.encode(body.tokens, reply_room=0) if body.tokens else []
    return {"prompt": encoder.tokenizer.decode_all(ids)}
