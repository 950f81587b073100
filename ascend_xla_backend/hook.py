"""Takes over pallas_call: those traced under `emulate` lower to the emulator, and no others.

`emulate` marks equations with XLA metadata. The mark is part of jit's cache key and survives
transformations, so the context need only be active while a function is traced.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir

from ascend_xla_backend import jax_internals
from ascend_xla_backend.chip import DEFAULT_CHIP, Chip, ChipLike, find_chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.runtime.emulator.launch import check_seed, launch


@dataclass(frozen=True)
class _Setting:
    chip: Chip
    shuffle: int | None = None


_MARK = "ascend_emulation"
_SETTINGS: dict[str, _Setting] = {}
_CURRENT: ContextVar[_Setting | None] = ContextVar(_MARK, default=None)


def current_chip() -> Chip | None:
    """The chip of the enclosing `emulate` or `compile`, if there is one."""
    setting = _CURRENT.get()
    return setting.chip if setting else None


@contextmanager
def emulate(chip: ChipLike | None = None, *, shuffle: int | None = None) -> Iterator[None]:
    """Runs every `pl.pallas_call` traced inside on the emulator.

    Args:
        chip: Such as "910B3" or "910_9362", or a chip's .toml file. By default the enclosing
            context's, else the 910B3.
        shuffle: A seed. The pipes then run in a random order that the flags allow, and buffers,
            padding and outputs start as NaN. By default the enclosing context's.
    """
    check_seed(shuffle)
    outer = _CURRENT.get() or _Setting(find_chip(DEFAULT_CHIP))
    setting = _Setting(
        outer.chip if chip is None else find_chip(chip),
        outer.shuffle if shuffle is None else shuffle,
    )
    mark = f"{setting.chip.name}-{hashlib.sha256(repr(setting).encode()).hexdigest()[:16]}"
    _SETTINGS[mark] = setting
    token = _CURRENT.set(setting)
    try:
        with set_xla_metadata(**{_MARK: mark}):
            yield
    finally:
        _CURRENT.reset(token)


def chip_of(equation: Any) -> Chip:
    """The chip that an equation was traced for."""
    return _SETTINGS[equation.ctx.xla_metadata[_MARK]].chip


def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    metadata = jax_internals.metadata_at_trace_time(context)
    if _MARK not in metadata:
        return jax_internals.lower_as_jax_does(context, *operands, **params)
    platforms = context.platforms or context.module_context.platforms
    if set(platforms) != {"cpu"}:
        raise AscendError(
            f"The Ascend emulator runs on the CPU, but this is being compiled for "
            f"{', '.join(platforms)}. Set JAX_PLATFORMS=cpu."
        )
    setting = _SETTINGS[metadata[_MARK]]
    program = compile_call(context.avals_in, params, setting.chip)

    def run(*arrays: Any) -> Any:
        return launch(program, arrays, context.avals_out, shuffle=setting.shuffle)

    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


jax_internals.replace_pallas_lowering(_lower)
