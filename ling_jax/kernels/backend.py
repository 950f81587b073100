"""The backends' names."""

from typing import Literal, cast, get_args

import jax

from ling_jax.errors import LingError
from ling_jax.kernels.library import choose_instruction_set

Backend = Literal["xla", "cpu", "pallas", "ascend"]
PALLAS_BACKENDS = ("pallas", "ascend")  # those that run the Pallas kernels


def check_backend(name: str) -> None:
    if name not in ("auto", *get_args(Backend)):
        raise LingError(f"There is no backend {name!r}. Choose auto, cpu, xla, pallas or ascend.")


def resolve_backend(name: str) -> Backend:
    """This may start JAX, after which it can make no more devices and join no other process."""
    check_backend(name)
    if name == "auto":
        name = "cpu" if jax.default_backend() == "cpu" else "xla"
    if name == "cpu":
        choose_instruction_set()
    return cast(Backend, name)
