"""Decides whether a model will fit in memory, before its weights are read or downloaded."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import psutil

from ling_jax.errors import LingError
from sharding.partitioning import Partitioning

# For each cgroup version: the limit, the statistics, and the line for what cannot be evicted.
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def available_bytes() -> int:
    """Returns the free memory of the default device."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    if statistics.get("bytes_limit") and jax.default_backend() != "cpu":
        return int(statistics["bytes_limit"] - statistics.get("bytes_in_use", 0))
    free = [int(psutil.virtual_memory().available)]
    for limit, stat, key in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or a limit of "max"
            used = dict(line.split() for line in (_CGROUP / stat).read_text().splitlines())
            free.append(int((_CGROUP / limit).read_text()) - int(used[key]))
    return min(free)


def rank_bytes(arrays: Any) -> int:
    """Returns the bytes that each device holds of a tree of arrays, or of their shapes."""
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def local_bytes(stage_bytes: Sequence[int], partitioning: Partitioning) -> int:
    """Returns how much of `available_bytes` is taken, given the bytes on a device of each stage.

    A process's CPU devices share its memory.
    """
    devices = [len(stage.sharding([], []).addressable_devices) for stage in partitioning.stages]
    held = list(zip(stage_bytes, devices, strict=True))
    if jax.default_backend() == "cpu":
        return sum(size * count for size, count in held)
    return max(size for size, count in held if count)


def check_memory(name: str, weights: int, caches: int) -> None:
    """Refuses a model whose weights and caches, in bytes, exceed the free memory."""
    available = available_bytes()
    if weights + caches > available:
        remedy = (
            "Lower max_model_len or max_num_seqs."
            if weights < available
            else "Use a machine with more memory, or a smaller model."
        )
        raise LingError(
            f"{name} needs {weights / 2**30:,.1f} GiB of memory for its weights and "
            f"{caches / 2**30:,.1f} GiB ({caches:,} bytes) for its caches, "
            f"but {available / 2**30:,.1f} GiB is available. {remedy}"
        )


def check_card_memory(name: str, weights: int, caches: int, available: int) -> None:
    """Refuses a model whose weights and caches, in bytes on each card, exceed its free memory."""
    if weights + caches > available:
        remedy = (
            "Lower max_model_len or cache_bytes"
            if weights < available
            else "Quantise it, spread it over more cards with a layout"
        )
        raise LingError(
            f"{name} needs {weights / 2**20:,.1f} MiB of each card's memory for its weights and "
            f"{caches / 2**20:,.1f} MiB for its caches, but {available / 2**20:,.1f} MiB is free. "
            f"{remedy}, or stop other programs that use the cards, which `npu-smi info` lists."
        )
