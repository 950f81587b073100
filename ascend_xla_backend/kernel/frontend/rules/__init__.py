"""The built-in rules. Importing a module registers its rules, over any that came before."""

from ascend_xla_backend.kernel.frontend.rules import (  # noqa: F401
    atomics,
    bitcast,
    bits,
    contraction,
    control,
    conversion,
    elementwise,
    gather,
    hints,
    maths,
    memory,
    printing,
    random,
    scatter,
    selection,
    semaphores,
    shapes,
    sorting,
    trigonometry,
)
