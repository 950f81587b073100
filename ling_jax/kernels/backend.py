"""The backends and the types that they compute in, and the choice among them."""

from typing import Literal, cast, get_args

import jax

from ling_jax.errors import LingError
from ling_jax.kernels.library import choose_instruction_set

Backend = Literal["xla", "cpu", "pallas", "ascend"]
PALLAS_BACKENDS = ("pallas", "ascend")  # those that run the Pallas kernels
_DTYPES = ("bfloat16", "float32")


def check_backend(name: str) -> None:
    if name not in ("auto", *get_args(Backend)):
        raise LingError(f"There is no backend {name!r}. Choose auto, cpu, xla, pallas or ascend.")


def dtype_name(dtype: object) -> str:
    """Returns the name of a type that the backends can compute in, given as a name or a type."""
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name not in _DTYPES:
        raise LingError(f"dtype is {name!r}. Choose {' or '.join(_DTYPES)}.")
    return name


def resolve_backend(name: str, partitioner: str = "manual") -> Backend:
    """Returns the backend that `name` stands for on this machine.

    This may start JAX, after which it can make no more devices and join no other process.
    """
    check_backend(name)
    if name == "auto":
        name = "cpu" if jax.default_backend() == "cpu" and partitioner == "manual" else "xla"
    if name == "cpu":
        choose_instruction_set()
    return cast(Backend, name)
