"""The error that bad input raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from ling_common.errors import UserError
from sharding import ShardingError


class LingError(UserError):
    """A checkpoint, option or prompt that cannot be used. Its message says why, and the fix."""


class PromptTooLong(LingError):
    """Agents tell this from other errors, since they can shorten a history and try again."""


@contextmanager
def as_ling_errors() -> Iterator[None]:
    """So that callers have one error to catch, whichever package found the fault."""
    try:
        yield
    except ShardingError as error:
        raise LingError(str(error)) from None
