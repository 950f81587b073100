"""The error that bad input raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from ascend_xla_backend.errors import DeviceError, DeviceLost
from ling_common.errors import UserError
from sharding import ShardingError


class LingError(UserError):
    """A checkpoint, option or prompt that cannot be used. Its message says why, and the fix."""


class PromptTooLong(LingError):
    """Agents tell this from other errors, since they can shorten a history and try again."""


class CardError(LingError, DeviceError):
    """A card that is missing, or that cannot do what was asked."""


class CardLost(CardError, DeviceLost):
    """A fault or a time-out, after which the model's weights and caches are gone."""


@contextmanager
def as_ling_errors() -> Iterator[None]:
    """So that callers have one error to catch, whichever package found the fault."""
    try:
        yield
    except ShardingError as error:
        raise LingError(str(error)) from None
    except DeviceError as error:
        kind = CardLost if isinstance(error, DeviceLost) else CardError
        raise kind(error.problem, fix=error.fix) from None
