"""Defines errors in the shape that OpenAI's clients read."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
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
        kind = _TYPES.get(status, "invalid_request_error")
        self.status = status
        self.headers = _HEADERS.get(status, {})
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }
