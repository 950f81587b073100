"""The backends' names."""

from typing import Literal, cast, get_args

from ling_jax.errors import LingError

Backend = Literal["xla", "pallas", "ascend"]


def resolve_backend(name: str) -> Backend:
    if name == "auto":
        return "xla"
    if name not in get_args(Backend):
        raise LingError(f"There is no backend {name!r}. Choose auto, xla, pallas or ascend.")
    return cast(Backend, name)
