"""The table that gives an operation its implementation on each backend."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import jax

from ling_jax.kernels.backend import PALLAS_BACKENDS, Backend

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Implementations(Generic[Result]):
    """The implementations of one operation. They take the same arguments and agree on the result.

    Attributes:
        xla: Plain JAX, for any device.
        cpu: The native kernel, or `xla` again where the operation has none.
        pallas: The Pallas kernel, which serves the `pallas` and `ascend` backends. It also takes
            the keywords `backend` and `schedule`. With None, those backends take `xla`, from
            which `ascend` generates its own kernels.
        ascend: A Pallas kernel that takes the place of `pallas` on the `ascend` backend, if that
            chip has a better way.
    """

    xla: Callable[..., Result]
    cpu: Callable[..., Result]
    pallas: Callable[..., Result] | None
    ascend: Callable[..., Result] | None = None

    def on(self, backend: Backend, schedule: object = None) -> Callable[..., Result]:
        """Returns the implementation for a backend. A schedule tiles the Pallas kernel."""
        if backend == "ascend" and self.ascend:
            return partial(self.ascend, backend=backend, schedule=schedule)
        if backend in PALLAS_BACKENDS and self.pallas:
            return partial(self.pallas, backend=backend, schedule=schedule)
        return self.cpu if backend == "cpu" else self.xla


def differentiated_as(
    function: Callable[..., Result], reference: Callable[..., Result]
) -> Callable[..., Result]:
    """Gives `function` the derivatives of `reference`, which computes the same values.

    JAX cannot reverse a loop whose trip count is data, and the efficient forms have such loops.
    Arrays are passed by position, and compile-time constants by keyword.
    """

    def call(*arrays: Any, **constants: Any) -> Result:
        primal = jax.custom_jvp(lambda *operands: function(*operands, **constants))
        primal.defjvp(partial(jax.jvp, partial(reference, **constants)))
        return primal(*arrays)

    return call
