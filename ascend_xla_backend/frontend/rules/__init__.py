"""The built-in rules."""

from ascend_xla_backend.frontend.rules import (  # noqa: F401
    contraction,
    control,
    elementwise,
    maths,
    memory,
    shapes,
)
