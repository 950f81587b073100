"""Keeps compiled steps on disk between runs."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from ling_common.cache import cache_folder


def use_compile_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has already placed or disabled it."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if folder := cache_folder():
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()
