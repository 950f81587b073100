"""What the server is called, whom it answers, and how much it takes."""

from dataclasses import dataclass, field

MAX_NESTING = 64
MAX_CHOICES = 128  # n, times the prompts
MAX_STOPS, MAX_STOP_LENGTH = 32, 256  # the engine's thread looks for them after every token
BODY_SECONDS = 30


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 16 * 2**20
    max_queue: int = 256  # sequences, beyond those that can run
    max_output_tokens: int | None = None  # None leaves only the context's limit
