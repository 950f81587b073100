"""Takes over pallas_call: those traced under `emulate` or `on_device` are compiled for Ascend.

The context marks equations with XLA metadata. The mark is part of jit's cache key and survives
transformations, so the context need only be active while a function is traced. JAX is left
untouched until a context is first entered.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, NoReturn

from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir

from ascend_xla_backend import jax_internals
from ascend_xla_backend.chip import Chip, ChipLike
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import Params
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.runtime.acl.callbacks import callback_failures_as_errors
from ascend_xla_backend.runtime.protocol import Runtime
from ascend_xla_backend.runtime.selection import (
    current_runtime,
    find_runtime,
    find_target,
    selecting,
)
from ascend_xla_backend.target import targeting


class _Device(NamedTuple):
    """What a marked equation is compiled for, and what runs it."""

    chip: Chip
    runtime: Runtime


_MARK = "ascend_emulation"
_DEVICES: dict[str, _Device] = {}  # by mark, since metadata can hold only text


@contextmanager
def emulate(chip: ChipLike | None = None, *, shuffle: int | None = None) -> Iterator[None]:
    """Runs every `pl.pallas_call` traced inside on the emulator.

    Args:
        chip: Such as "910B3" or "910_9362", or a chip's .toml file. By default the enclosing
            context's, else the 910B3.
        shuffle: A seed. The pipes then run in a random order that the flags allow, and buffers,
            padding and outputs start as NaN. By default the enclosing context's.
    """
    emulator = find_runtime("emulator", shuffle)
    with running_on(emulator, find_target(emulator, chip)):
        yield


@contextmanager
def on_device(device: str | None = None, chip: ChipLike | None = None) -> Iterator[None]:
    """Runs every `pl.pallas_call` traced inside on a device, and makes that the default for `jit`.

    On a card, each such call copies its arrays there and back. `jit` can keep them there.

    Args:
        device: "npu" for an Ascend card, or "emulator". By default the enclosing context's, else
            the emulator. With "npu:4", the ranks take the cards from number 4 on.
        chip: As for `emulate`. On a card it is by default the card's own, and can be no other.
    """
    runtime = find_runtime(device)
    with running_on(runtime, find_target(runtime, chip)), callback_failures_as_errors():
        yield


@contextmanager
def running_on(runtime: Runtime, chip: Chip) -> Iterator[None]:
    """Compiles every `pl.pallas_call` traced inside for `chip`, and launches it on `runtime`."""
    _install_lowering()
    device = _Device(chip, runtime)
    mark = f"{chip.name}-{hashlib.sha256(repr(device).encode()).hexdigest()[:16]}"
    _DEVICES[mark] = device
    with selecting(runtime), targeting(chip), set_xla_metadata(**{_MARK: mark}):
        yield


def chip_of(equation: JaxprEqn) -> Chip:
    """Returns the chip that an equation was traced for."""
    metadata = equation.ctx.xla_metadata or {}
    return _DEVICES[metadata[_MARK]].chip


def refuse_mesh_kernel(params: Params) -> NoReturn:
    """Raises the error for a kernel that is mapped over a mesh of cores, and not over a grid."""
    meshes = params.get("meshes") or [params["mesh"]]
    if any("mosaic_gpu" in type(mesh).__module__ for mesh in meshes):
        raise AscendError(
            "this is a Mosaic GPU kernel, which programs NVIDIA's warpgroups and barriers.",
            fix="Use the library's Triton or TPU kernel, or write it with `pl.pallas_call`.",
        )
    raise AscendError(
        "`pl.kernel` and `pl.core_map`, which map a kernel over a mesh of cores, are unsupported.",
        fix="Use `pl.pallas_call`, with a parallel grid axis for the cores.",
    )


@cache
def _install_lowering() -> None:
    jax_internals.replace_pallas_lowering(_lower)
    jax_internals.describe_host_as_tpu(lambda: current_runtime() is not None)
    jax_internals.replace_mesh_kernel_lowering(_lower_mesh_kernel)


def _lower_mesh_kernel(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    if _MARK in jax_internals.metadata_at_trace_time(context):
        refuse_mesh_kernel(params)
    return jax_internals.lower_mesh_kernel_as_jax_does(context, *operands, **params)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    metadata = jax_internals.metadata_at_trace_time(context)
    if _MARK not in metadata:
        return jax_internals.lower_as_jax_does(context, *operands, **params)
    chip, runtime = _DEVICES[metadata[_MARK]]
    runtime.check_platforms(context.platforms or context.module_context.platforms)
    program = compile_call(jax_internals.operand_types(context), params, chip)

    def launch(*arrays: Array) -> Sequence[Array]:
        return runtime.launch(program, arrays, context.avals_out)

    return mlir.lower_fun(launch, multiple_results=True)(context, *operands)
