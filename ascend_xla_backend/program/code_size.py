"""How much machine code a statement becomes. The timing model and the compiler both count by this.

Huawei's compiler is closed, so these are assumptions. A tile instruction becomes a few machine
operations, and the headers' loops over rows stay loops. Each operation comes with the scalar
instructions that set its addresses, strides and mask.
"""

INSTRUCTION_BYTES = 4
OPERATION_INSTRUCTIONS = 8  # one machine operation of a pipe, with its set-up


def code_bytes(*, operations: int = 0, instructions: int = 0) -> int:
    """Returns the size of some machine operations, and of lone instructions such as flags."""
    return INSTRUCTION_BYTES * (OPERATION_INSTRUCTIONS * operations + instructions)
