"""Types for the places where the backend meets JAX."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

# JAX gives these three no static type.
PyTree: TypeAlias = Any  # arrays, nested in any containers
Params: TypeAlias = Mapping[str, Any]  # an equation's parameters, which differ by primitive
Function: TypeAlias = Callable[..., Any]  # a function to trace, with any signature

JaxprLike: TypeAlias = Jaxpr | ClosedJaxpr


class Shaped(Protocol):
    """An array, or its type: a `jax.ShapeDtypeStruct` or an abstract value."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...
