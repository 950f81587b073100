"""Defines the server's settings and its fixed limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MAX_NESTING = 64
MAX_CONTAINERS = 100_000  # objects and arrays in a body, each of which is validated
MAX_CHOICES = 128  # n, times the prompts
MAX_STOPS = 32  # the engine's thread looks for every stop string after every token
MAX_STOP_LENGTH = 256
MAX_STOP_IDS = 1024
MAX_BIASES = 4096  # they are added to the logits for every token
MAX_TOOLS = 1024
MAX_PROMPT_LOGPROBS = 2**21  # in one response, with each alternative counted
MAX_COUNTED_TOKENS = 2**20  # a prompt can be counted up to this, or the context if that is longer
BODY_SECONDS = 30


@dataclass(frozen=True)
class Settings:
    """The served model's names, the API keys, and the limits that an operator can change."""

    model_name: str
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # any one of them will do
    max_body_bytes: int = 16 * 2**20
    max_queue: int = 256  # sequences, beyond those that can run
    max_output_tokens: int | None = None  # None leaves only the context's limit
    other_names: tuple[str, ...] = ()
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)  # defaults
    seed: int | None = None  # of the replies that have none of their own

    @property
    def model_names(self) -> tuple[str, ...]:
        """Every name that a request may ask for."""
        return (self.model_name, *self.other_names)
