"""The built-in rules."""

from ascend_xla_backend.kernel.frontend.rules import (  # noqa: F401
    contraction,
    control,
    elementwise,
    gather,
    maths,
    memory,
    selection,
    shapes,
)
