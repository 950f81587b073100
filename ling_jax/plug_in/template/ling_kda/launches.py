"""Passes tensors to the library's two functions, without reading any on the host.

A kernel takes its counts from device memory. Each is passed as an entry of a table 0, 1, 2, ...
that stays on the device, so a call of a new length copies nothing there.
"""

import json
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from ascend_xla_backend.exporter.templates import ascend_torch
else:
    from .library import ascend_torch


class Unserved(ValueError):
    """The kernels cannot serve a call, and have touched nothing.

    Its message holds nothing that changes from step to step, so that it is logged only once.
    """


class Compiled(NamedTuple):
    """What the kernels were compiled for. The last four are their capacities."""

    format: int
    heads: int
    head_dim: int
    chunk: int
    lowest_gate: float
    line: int  # the floats in a line of the pool
    tokens: int
    sequences: int
    columns: int
    pool_lines: int


COMPILED = Compiled(**json.loads(Path(__file__).with_name("kernels.json").read_text()))


class Batch(NamedTuple):
    """A call's checked inputs. The tokens of q, k, v, g and beta are packed end to end."""

    inputs: tuple[torch.Tensor, ...]
    cu_seqlens: torch.Tensor
    scale: float
    normalises: bool

    @property
    def device(self) -> torch.device:
        return self.inputs[0].device

    @property
    def tokens(self) -> int:
        return self.inputs[0].shape[:2].numel()

    @property
    def sequences(self) -> int:
        return len(self.cu_seqlens) - 1

    def arguments(self) -> list[torch.Tensor]:
        q, k, v, g, beta = self.inputs
        return [
            _counting(self.device)[self.sequences],
            _counting(self.device)[self.tokens],
            _dense(self.cu_seqlens, torch.int32),
            _constant((self.scale, float(self.normalises)), torch.float32, self.device),
            *(x.contiguous() for x in (q, k, v)),
            *(_dense(x, torch.float32) for x in (g, beta)),
        ]

    def new_output(self) -> torch.Tensor:
        v = self.inputs[2]
        return torch.empty(v.shape, dtype=v.dtype, device=v.device)


def launch_chunked(batch: Batch, initial: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output, and each sequence's final state."""
    function = _function("chunk_kda", batch.device)
    chunks = (batch.tokens + batch.sequences * (COMPILED.chunk - 1)) // COMPILED.chunk
    initial = _dense(initial, torch.float32)
    results = batch.new_output(), torch.empty_like(initial)
    scratch = [
        torch.empty((chunks, *x.shape[1:]), dtype=x.dtype, device=batch.device)
        for x in function.arrays[function.argument_count + len(results) :]
    ]
    count = _counting(batch.device)[chunks]
    function.launch_within(*batch.arguments(), count, initial, *results, *scratch)
    return results


def launch_recurrent(
    batch: Batch, pool: torch.Tensor, indices: torch.Tensor, accepted: torch.Tensor | None
) -> torch.Tensor:
    """Returns the output, and updates the pool. `indices` is [sequences, columns]."""
    function = _function("recurrent_kda", batch.device)
    layout = len(pool), pool.stride(0) // COMPILED.line, indices.shape[1]
    extent = (len(pool) - 1) * pool.stride(0) + pool.shape[1:].numel()
    output = batch.new_output()
    function.launch_within(
        *batch.arguments(),
        _constant(layout, torch.int32, batch.device),
        _dense(indices, torch.int32),
        _ones(batch.device) if accepted is None else _dense(accepted, torch.int32),
        pool.as_strided((extent,), (1,)),
        output,
    )
    return output


def _function(name: str, device: torch.device) -> ascend_torch.Function:
    library = _library()
    if isinstance(library, str):
        raise Unserved(library)
    try:
        library.prepare(device)
    except ascend_torch.LibraryError as error:
        raise Unserved(str(error)) from None
    return library[name]


@cache
def _library() -> ascend_torch.Library | str:
    """Returns the library, or why there is none, so that a failed build is not tried again."""
    try:
        return ascend_torch.load()
    except ascend_torch.LibraryError as error:
        return str(error)


def _dense(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Copies, on the device, only a tensor of another type or with gaps."""
    return x.to(dtype).contiguous()


# These are uploaded once and never freed, since a captured graph keeps their addresses.


@cache
def _counting(device: torch.device) -> torch.Tensor:
    return torch.arange(COMPILED.tokens + 1, dtype=torch.int32, device="cpu").to(device)


@cache
def _ones(device: torch.device) -> torch.Tensor:
    return _constant((1,) * COMPILED.sequences, torch.int32, device)


@cache
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device)
