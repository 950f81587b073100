"""Picks the winner of a search, for `tune` and for `build`: the fastest candidate that is right.

Timing a candidate needs no data, and verifying one runs it. So all are timed, and only the fastest
are verified.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

from ascend_xla_backend.errors import AscendError, DeviceError

_Candidate = TypeVar("_Candidate")
_Evidence = TypeVar("_Evidence")


def first_verified(
    candidates: Iterable[_Candidate],
    verify: Callable[[_Candidate], _Evidence],
    reject: Callable[[_Candidate, AscendError], None],
) -> tuple[_Candidate, _Evidence] | None:
    """Returns the first candidate that passes, with what `verify` returned, or None if none does.

    A candidate fails if `verify` raises an AscendError, and `reject` is then told why. A card
    that fails ends the search, since it would fail every other candidate too.
    """
    for candidate in candidates:
        try:
            return candidate, verify(candidate)
        except DeviceError:
            raise
        except AscendError as error:
            reject(candidate, error)
    return None
