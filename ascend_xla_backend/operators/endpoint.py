"""Asks a language model behind an OpenAI-compatible endpoint."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from urllib import request
from urllib.error import HTTPError
from urllib.parse import urlsplit

from ascend_xla_backend.files import Json
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.reply_grammar import REPLY_GRAMMAR

KEY_VARIABLE = "ASCEND_API_KEY"  # not OPENAI_API_KEY, which would then go to any host named
TIMEOUT_SECONDS = 600
MAX_BYTES = 2**20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible server. `url` is its base, as in http://127.0.0.1:8000/v1.

    Attributes:
        constrains: Asks it to keep replies to their grammar, by vLLM's `structured_outputs`.
    """

    url: str
    model: str | None = None
    constrains: bool = False

    def ask(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Returns the text of the model's reply."""
        body: dict[str, Json] = {"messages": messages, "temperature": 0}
        if self.model:
            body["model"] = self.model
        if self.constrains:
            body["structured_outputs"] = {"grammar": REPLY_GRAMMAR}
        try:
            data = self._post(json.dumps(body).encode())
        except HTTPError as error:
            with error:
                said = json.dumps(error.read(300).decode(errors="replace"))
            raise _failure(f"answered with status {error.code}: {said}") from None
        except (OSError, ValueError, HTTPException) as error:
            raise _failure(f"cannot be reached: {getattr(error, 'reason', error)}") from None
        if len(data) > MAX_BYTES:
            raise _failure(f"answered with over {MAX_BYTES >> 20} MiB")
        try:
            return "" + (json.loads(data)["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError, RecursionError):
            raise _failure("did not answer with a chat completion") from None

    def _post(self, body: bytes) -> bytes:
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it is not an http or https URL")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {key}"
        url = parts._replace(path=f"{path}/chat/completions").geturl()
        proxies = request.ProxyHandler({} if parts.hostname in _LOOPBACK else None)
        opener = request.build_opener(proxies, _NoRedirects)
        with opener.open(request.Request(url, body, headers), timeout=TIMEOUT_SECONDS) as response:
            return bytes(response.read(MAX_BYTES + 1))


class _NoRedirects(request.HTTPRedirectHandler):
    """Refuses redirects, so that the words and the key go only where the user said."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _failure(what: str) -> GateError:
    fix = f"Check --endpoint, --model and {KEY_VARIABLE}."
    return GateError("endpoint", f"the endpoint {what}.", fix)
