"""The compiler's intermediate representation (IR): its types, text form, verifier and folding.

A kernel passes through three dialects, each a type in `kernels.py`, on its way to a Program:

    TileKernel      operations on two-dimensional SSA tiles (`operations.py`)
    MachineKernel   instructions with addresses, and calls to the cube (`machine.py`)
    PlacedKernel    the same, as one stream for the cube and one for the vector cores

Scalars, windows and control flow are the Program's own, from `ascend_xla_backend.program`.
"""
