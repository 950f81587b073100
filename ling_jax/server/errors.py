"""Defines errors, in the shapes that OpenAI's and Anthropic's clients read."""

from typing import Any

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    500: {"X-Should-Retry": "false"},  # the same request would fail in the same way
}


class ApiError(Exception):
    """A refusal or a failure, with the status, headers and body of its response."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = _HEADERS.get(status, {})
        self._param = param
        self._code = code

    @property
    def openai_body(self) -> dict[str, Any]:
        """The error as every route but Anthropic's gives it."""
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self._param, "code": self._code}
        return {"error": error}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        """The error as /v1/messages gives it."""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        message = str(self)
        if self._code == "context_length_exceeded":  # that API has no codes, and says it this way
            message = f"prompt is too long: {message}"
        return {"type": "error", "error": {"type": kind, "message": message}}
