"""Keeps compiled steps on disk between runs."""

import os
import time
from contextlib import suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from ling_common.cache import cache_folder
from sharding.jax_internals import is_whole_cache_entry

_STAMP = "last-checked"
_CLOCK_SLACK_SECONDS = 2  # file systems round their times


def use_compile_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has already placed or disabled it."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if folder := cache_folder():
        with suppress(OSError):  # another process may be sweeping too
            drop_damaged_entries(folder)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()


def drop_damaged_entries(folder: Path) -> None:
    """Checks the entries that have changed since the last call.

    JAX writes them in place, so a kill can cut one short. It then warns of that entry in every
    run, and never replaces it.
    """
    stamp = folder / _STAMP
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    started = time.time() - _CLOCK_SLACK_SECONDS
    for entry in folder.glob("*-cache"):
        if entry.stat().st_ctime >= checked and not is_whole_cache_entry(entry.read_bytes()):
            entry.unlink()
    stamp.touch()
    os.utime(stamp, (started, started))
