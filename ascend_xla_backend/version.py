"""The version of the compiler and the timing model, for the keys of what is kept on disk."""

import hashlib
from functools import cache
from pathlib import Path

import jax


@cache
def backend_version() -> str:
    """Returns a digest of the backend's sources, chips and schedules, and of JAX's version.

    A release number would miss an edited checkout.
    """
    package = Path(__file__).parent
    digest = hashlib.sha256(jax.__version__.encode())
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".cc", ".h", ".toml", ".json") and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()
