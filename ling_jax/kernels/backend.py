"""The backends' names."""

from typing import Literal, cast, get_args

import jax

from ling_jax.errors import LingError
from ling_jax.kernels.library import choose_instruction_set

Backend = Literal["xla", "cpu", "pallas", "ascend"]


def resolve_backend(name: str) -> Backend:
    if name == "auto":
        name = "cpu" if jax.default_backend() == "cpu" else "xla"
    if name not in get_args(Backend):
        raise LingError(f"There is no backend {name!r}. Choose auto, cpu, xla, pallas or ascend.")
    if name == "cpu":
        choose_instruction_set()
    return cast(Backend, name)
