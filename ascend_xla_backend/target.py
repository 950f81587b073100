"""The chip that is being compiled for. It imports no compiler, so any code may ask."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ascend_xla_backend.chip import DEFAULT_CHIP, Chip, ChipLike, find_chip

_CHIP: ContextVar[Chip | None] = ContextVar("ascend_chip", default=None)


def current_chip() -> Chip | None:
    """Returns the chip of the enclosing `emulate` or `compile`, if there is one."""
    return _CHIP.get()


def target_chip(target: ChipLike | None) -> Chip:
    """Returns the chip that `target` names: by default the current one, and else the 910B3."""
    return find_chip(target or current_chip() or DEFAULT_CHIP)


@contextmanager
def targeting(chip: Chip) -> Iterator[None]:
    """Makes `chip` the current one."""
    token = _CHIP.set(chip)
    try:
        yield
    finally:
        _CHIP.reset(token)
