"""Finds the folder in which compiled code is kept between runs."""

import os
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path | None:
    """Returns the user's own cache folder, and makes it if need be. None if it is not writable."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ling-jax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return None
