"""A whole kernel, in each of the three dialects."""

from dataclasses import dataclass
from typing import NamedTuple

from ascend_xla_backend.kernel.ir.machine import MachineOp
from ascend_xla_backend.kernel.ir.operations import Op
from ascend_xla_backend.program.control import Body, Let
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Interpret
from ascend_xla_backend.program.scalars import AffineExpr, Index


class ParallelAxis(NamedTuple):
    """An axis of the grid whose steps may run in any order, and on any core."""

    variable: AffineExpr
    extent: Index


@dataclass(frozen=True)
class KernelInterface:
    """A kernel's name and its arrays. A result that is also an operand is updated in place."""

    name: str
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    arithmetic: Body = ()  # these two pass on to the Program
    interpret: Interpret | None = None


@dataclass(frozen=True)
class PackedArrays:
    """The two arrays into which `pack` puts every constant and all scratch."""

    constants: Tensor
    workspace: Tensor


@dataclass(frozen=True)
class TileKernel:
    """A kernel of tile operations. `body` runs once for each point of the parallel axes."""

    interface: KernelInterface
    prologue: tuple[Let, ...]  # scalar code that reads the extents of a dynamic grid
    parallel: tuple[ParallelAxis, ...]
    body: Body[Op]
    buffers: int  # how many steps may be in flight on a core


@dataclass(frozen=True)
class MachineKernel:
    """A kernel whose tiles have addresses in the Unified Buffer, but whose steps have no cores."""

    interface: KernelInterface
    prologue: tuple[Let, ...]
    parallel: tuple[ParallelAxis, ...]
    body: Body[MachineOp]
    packed: PackedArrays | None = None


@dataclass(frozen=True)
class PlacedKernel:
    """A kernel as the streams of `groups` core groups. It lacks only the flags of a Program.

    `streamed` are the operands of which the cube reads a different part in each parallel step.
    """

    interface: KernelInterface
    packed: PackedArrays
    groups: int
    cube: Body[MachineOp]
    vector: Body[MachineOp]
    streamed: tuple[Tensor, ...] = ()


KernelIR = TileKernel | MachineKernel | PlacedKernel
