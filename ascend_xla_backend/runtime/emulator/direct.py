"""Runs a Program on the native emulator, on the host's own memory and without XLA."""

import weakref
from collections.abc import Sequence

import numpy as np

from ascend_xla_backend.errors import EmulatorFault
from ascend_xla_backend.library import load_library
from ascend_xla_backend.program.encode import encode
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.emulator.printing import PRINTER


class LoadedProgram:
    """A legal Program that is decoded once, for any number of launches."""

    def __init__(self, program: Program) -> None:
        self._library = load_library()
        self._library.AscendSetPrinter(PRINTER)
        self._constants = np.ascontiguousarray(program.constants.data)
        words, strings = encode(program)
        operands = 1 + len(program.operands)
        self._handle = self._library.AscendLoad(words.ctypes.data, strings.encode(), operands)
        weakref.finalize(self, self._library.AscendUnload, self._handle).atexit = False

    def launch(self, addresses: Sequence[int], shuffle: int | None) -> None:
        """Runs it on the operands and the results at these addresses."""
        arrays = np.array([self._constants.ctypes.data, *addresses], np.uintp)
        seed = -1 if shuffle is None else shuffle
        fault = self._library.AscendLaunch(self._handle, arrays.ctypes.data, seed)
        if fault:
            raise EmulatorFault(fault.decode())


def launch_in_place(
    program: Program, arrays: Sequence[np.ndarray], shuffle: int | None = None
) -> None:
    """Runs a legal Program on contiguous arrays: one for each operand, then for each result."""
    for tensor, array in zip(program.operands + program.results, arrays, strict=True):
        assert array.flags.c_contiguous and array.nbytes == tensor.size, tensor.name
    LoadedProgram(program).launch([array.ctypes.data for array in arrays], shuffle)
