"""Defines the server's settings and its fixed limits."""

from dataclasses import dataclass, field

MAX_NESTING = 64
MAX_CHOICES = 128  # n, times the prompts
MAX_STOPS = 32  # the engine's thread looks for every stop string after every token
MAX_STOP_LENGTH = 256
BODY_SECONDS = 30


@dataclass(frozen=True)
class Settings:
    """The served model's name, the API key, and the limits that an operator can change."""

    model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 16 * 2**20
    max_queue: int = 256  # sequences, beyond those that can run
    max_output_tokens: int | None = None  # None leaves only the context's limit
