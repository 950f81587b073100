"""The built-in rules."""

from ascend_xla_backend.frontend.rules import (  # noqa: F401
    contraction,
    control,
    elementwise,
    gather,
    maths,
    memory,
    selection,
    shapes,
)
