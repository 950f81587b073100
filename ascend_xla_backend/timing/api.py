"""The timing model's entry point, for a Program or an Executable."""

from typing import overload

from ascend_xla_backend.checker.legality import require_legal
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalar_operands import Scalars, controlling_values
from ascend_xla_backend.timing.engine import Simulation
from ascend_xla_backend.timing.executable_profile import ExecutableProfile, profile_executable
from ascend_xla_backend.timing.profile import Profile
from ascend_xla_backend.timing.stream import CollectiveTime


@overload
def profile(program: Program, scalars: Scalars | None = None) -> Profile: ...
@overload
def profile(
    program: Executable,
    scalars: PyTree = None,
    *,
    arguments: PyTree = None,
    rank: int = 0,
    collective_us: CollectiveTime | None = None,
    exact: bool = False,
) -> ExecutableProfile: ...
def profile(
    program: Program | Executable,
    scalars: PyTree = None,
    *,
    arguments: PyTree = None,
    rank: int = 0,
    collective_us: CollectiveTime | None = None,
    exact: bool = False,
) -> Profile | ExecutableProfile:
    """Models one launch of a Program, or one call of an Executable. L2 starts cold.

    Args:
        scalars: For a Program, its controlling operands, as for `check`. For an Executable, the
            same as `arguments`.
        arguments: One rank's arguments, as the function takes them or as a flat list. None or a
            `ShapeDtypeStruct` stands for one that is not known. The integers usually suffice.
        rank: The rank that is timed.
        collective_us: Gives a collective's microseconds. Without it, they take no time.
        exact: Simulate every layer, iteration and launch whole, however long that takes.
    """
    if scalars is not None and arguments is not None:
        raise AscendError("profile was given its arguments twice.")
    given = arguments if scalars is None else scalars
    if isinstance(program, Executable):
        return profile_executable(program, given, rank, collective_us, exact)
    require_legal(program)
    return Profile(Simulation(program, controlling_values(program, given)))
