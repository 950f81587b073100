"""Keeps what is derived from a Program, which is too large to be hashed at every look-up."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from typing import TypeVar

from ascend_xla_backend.program.program import Program

MAX_PROGRAMS = 512

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Identity:
    number: int
    program: Program = field(compare=False)  # which keeps its number from being reused


def once_per_program(derive: Callable[[Program], _T]) -> Callable[[Program], _T]:
    """Caches a function's results for the Program objects that it has been given most recently."""
    cached = lru_cache(MAX_PROGRAMS)(lambda key: derive(key.program))
    return wraps(derive)(lambda program: cached(_Identity(id(program), program)))
