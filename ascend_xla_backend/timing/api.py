"""`ascend.profile`: the modelled or the measured time of a Program or an Executable."""

from typing import Literal, overload

from ascend_xla_backend.checker.legality import require_legal
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalar_operands import Scalars, controlling_values
from ascend_xla_backend.runtime.selection import check_device
from ascend_xla_backend.timing.engine import Simulation
from ascend_xla_backend.timing.executable_profile import ExecutableProfile, profile_executable
from ascend_xla_backend.timing.measurement import Measurement, measure
from ascend_xla_backend.timing.profile import Profile
from ascend_xla_backend.timing.stream import CollectiveTime


@overload
def profile(
    program: Program, scalars: Scalars | None = None, *, device: Literal["emulator"] = "emulator"
) -> Profile: ...
@overload
def profile(
    program: Program | Executable,
    scalars: PyTree = None,
    *,
    arguments: PyTree = None,
    device: Literal["npu"],
) -> Measurement: ...
@overload
def profile(
    program: Executable,
    scalars: PyTree = None,
    *,
    arguments: PyTree = None,
    rank: int = 0,
    collective_us: CollectiveTime | None = None,
    exact: bool = False,
    device: Literal["emulator"] = "emulator",
) -> ExecutableProfile: ...
def profile(
    program: Program | Executable,
    scalars: PyTree = None,
    *,
    arguments: PyTree = None,
    rank: int = 0,
    collective_us: CollectiveTime | None = None,
    exact: bool = False,
    device: str = "emulator",
) -> Profile | ExecutableProfile | Measurement:
    """Models one launch of a Program, or one call of an Executable. L2 starts cold.

    Args:
        scalars: For a Program, its controlling operands, as for `check`. For an Executable, the
            same as `arguments`.
        arguments: One rank's arguments, as the function takes them or as a flat list. None or a
            `ShapeDtypeStruct` stands for one that is not known. The integers usually suffice.
        rank: The rank that is timed.
        collective_us: Gives a collective's microseconds. Without it, they take no time.
        exact: Simulate every layer, iteration and launch whole, however long that takes.
        device: With "npu", nothing is modelled: it is run on a card, and timed there. Of the arrays
            that are not given, floats are random and integers zero.
    """
    check_device(device)
    if scalars is not None and arguments is not None:
        raise AscendError("profile was given its arguments twice.")
    given = arguments if scalars is None else scalars
    if device == "npu":
        if rank or collective_us or exact:
            fix = "Leave them out: a card runs all of every rank."
            raise AscendError("`rank`, `collective_us` and `exact` are for the model.", fix=fix)
        return measure(program, given)
    if isinstance(program, Executable):
        return profile_executable(program, given, rank, collective_us, exact)
    require_legal(program)
    return Profile(Simulation(program, controlling_values(program, given)))
