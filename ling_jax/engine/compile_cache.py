"""Keeps compiled steps on disk between runs."""

import os
from contextlib import suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def use_compile_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has already placed or disabled it."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    with suppress(OSError, RuntimeError):  # with no writable home, compile each time
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ling-jax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            compilation_cache.set_cache_dir(str(folder))
            compilation_cache.reset_cache()
