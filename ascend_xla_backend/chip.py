"""Chips, read from data files: those in chips/, or a user's own that extends one of them.

A file is a flat set of named figures. chips/cores/dav-c220.toml says what each one means, and
where it comes from. A shipped file names its `core`, and a user's names the chip that it `extends`.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import JsonValue, create_model

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import parse_toml, read_text
from ling_common.schema import (
    Number,
    Table,
    Violation,
    Whole,
    is_format,
    number_from,
    validate,
    whole_from,
)

DEFAULT_CHIP = "910B3"
_FOLDER = Path(__file__).with_name("chips")
# Each size, and the range that the compiler and the emulator can work with.
_SIZES = {
    "groups": (1, 1024),
    "clock_mhz": (1, 10**5),
    "l2_mib": (0, 10**5),
    "hbm_gib": (1, 10**5),
    "l1_kib": (64, 2**16),
    "l0a_kib": (32, 2**14),
    "l0b_kib": (32, 2**14),
    "l0c_kib": (8, 2**14),
    "ub_kib": (2, 2**14),
    "ub_reserved_kib": (0, 2**14),
    "cube_icache_kib": (1, 2**14),
    "vector_icache_kib": (1, 2**14),
    "pipe_flags": (2, 16),
    "core_flags": (2, 16),
    "core_flag_depth": (1, 255),
    "queue_depth": (2, 256),
}
# A chip file may sort its figures into these tables, by where they come from.
_ORIGINS = ("published", "fitted", "assumed", "estimates")
# The vector unit's machine operations. Each has the figures NAME_cycles and NAME_latency_cycles.
VECTOR_OPERATIONS = (
    "add", "multiply", "max", "divide", "add_scalar", "multiply_by_scalar",
    "exp", "log", "sqrt", "abs", "cast", "compare", "select",
    "fill", "copy", "spread", "transpose", "repeat_add", "repeat_max", "block_add", "block_max",
    "bitwise", "shift", "gather_pattern", "gather", "sort", "merge",
)  # fmt: skip
# Version 1's figures, where they have been fitted again. A copy of its files holds these.
_RELEASED_FIGURES = {
    "hbm_efficiency": 0.83,
    "hbm_write_cost": 1.6,
    "hbm_core_rate": 32,
    "l2_group_rate": 117,
    "l2_read_rate": 92,
    "l2_sharing_cost": 0.21,
    "l2_sharing_cycles": 60000,
    "memory_latency_cycles": 150,
    "transfer_cycles": 18,
    "launch_us": 1.2,
    "launch_group_us": 0.35,
}


@dataclass(frozen=True)
class Speeds:
    """The timing model's rates, in bytes a cycle, and its delays."""

    hbm_gb_per_s: float
    hbm_efficiency: float
    hbm_write_cost: float
    hbm_core_rate: float
    l2_group_rate: float
    l2_read_rate: float
    l2_sharing_cost: float
    l2_sharing_cycles: float
    ub_store_rate: float
    l0c_store_rate: float
    memory_latency_cycles: float
    transfer_cycles: float
    row_cycles: float
    l0a_rate: float
    l0b_rate: float
    extract_cycles: float
    l0c_move_rate: float
    l0c_move_cycles: float
    matmul_cycles: float
    matmul_latency_cycles: float
    vector_interval_cycles: float
    issue_cycles: float
    scalar_read_cycles: float
    core_flag_cycles: float
    launch_us: float
    launch_group_us: float
    vector_chain_cycles: float
    vector_mask_cycles: float
    scalar_divide_cycles: float
    launch_groups: float = field(default_factory=lambda: _default_chip().speeds.launch_groups)

    def time_to_launch(self, groups: int) -> float:
        """Returns the microseconds that a launch on some core groups takes, apart from its work."""
        return self.launch_us + self.launch_group_us * min(groups, self.launch_groups)


class VectorCost(NamedTuple):
    """The timing model's cost of one machine operation of the vector unit."""

    cycles: float  # for a repeat that meets no bank conflict
    latency_cycles: float


@dataclass(frozen=True)
class Estimates:
    """Coarse costs by which the compilers rank their choices. No modelled time uses them."""

    # For the kernel compiler's list scheduling and its choice of Unified Buffer addresses.
    kernel_round_trip_cycles: int
    kernel_start_up_cycles: int
    kernel_vector_rate: int
    kernel_transfer_rate: int
    kernel_product_rate: int
    kernel_fetch_rate: int
    # For the graph compiler's choice of block sizes.
    tiling_round_trip_cycles: int
    tiling_start_up_cycles: int
    tiling_transfer_cycles: int
    tiling_iteration_cycles: int
    tiling_vector_load_rate: int
    tiling_cube_load_rate: int
    tiling_short_row_bytes: int


@dataclass(frozen=True)
class Chip:
    """One device. A group is one cube core with two vector cores."""

    name: str
    base: str  # the shipped chip that it extends, or is
    groups: int
    clock_mhz: int
    l2_mib: int
    hbm_gib: int
    l1_kib: int
    l0a_kib: int
    l0b_kib: int
    l0c_kib: int
    ub_kib: int
    ub_reserved_kib: int
    pipe_flags: int
    core_flags: int
    core_flag_depth: int
    queue_depth: int
    speeds: Speeds
    # By default the rest are the default chip's. The costs are in the order of VECTOR_OPERATIONS.
    vector_costs: tuple[VectorCost, ...] = field(
        default_factory=lambda: _default_chip().vector_costs
    )
    estimates: Estimates = field(default_factory=lambda: _default_chip().estimates)
    cube_icache_kib: int = field(default_factory=lambda: _default_chip().cube_icache_kib)
    vector_icache_kib: int = field(default_factory=lambda: _default_chip().vector_icache_kib)

    def capacity(self, buffer: str) -> int:
        """Returns the bytes of an on-core buffer that a kernel may use."""
        reserved = self.ub_reserved_kib if buffer == "UB" else 0
        return int(getattr(self, f"{buffer.lower()}_kib") - reserved) * 1024

    def vector_cost(self, operation: str) -> VectorCost:
        """Returns the cost of one of VECTOR_OPERATIONS."""
        return self.vector_costs[VECTOR_OPERATIONS.index(operation)]

    def changes(self) -> dict[str, float]:
        """Returns the figures in which it differs from its base."""
        base = shipped_chip(self.base).figures()
        return {key: value for key, value in self.figures().items() if value != base[key]}

    def own_changes(self) -> dict[str, float]:
        """Returns its changes, less any that only repeat an earlier release's figure."""
        changes = self.changes().items()
        return {key: value for key, value in changes if value != _RELEASED_FIGURES.get(key)}

    def figures(self) -> dict[str, float]:
        """Returns every figure, by its key in a chip file."""
        figures = {key: getattr(self, key) for key in _SIZES} | vars(self.speeds)
        for operation, cost in zip(VECTOR_OPERATIONS, self.vector_costs, strict=True):
            figures |= {f"{operation}_{part}": value for part, value in cost._asdict().items()}
        return figures | vars(self.estimates)


ChipLike = str | os.PathLike[str] | Chip


def find_chip(chip: ChipLike) -> Chip:
    """Returns a shipped chip by its name, or reads one from a .toml file."""
    if isinstance(chip, Chip):
        return chip
    if isinstance(chip, os.PathLike) or str(chip).lower().endswith(".toml"):
        return _read_chip(Path(chip))
    return shipped_chip(str(chip))


def shipped_names() -> list[str]:
    """Lists the chips that come with the package."""
    return sorted(_shipped_files())


def _shipped_files() -> dict[str, Path]:
    return {path.stem.upper().removeprefix("ASCEND"): path for path in _FOLDER.glob("*.toml")}


@cache
def shipped_chip(name: str) -> Chip:
    """Returns the chip in chips/NAME.toml, which takes the rest of its figures from its core.

    `name` may be in any case and may begin with "Ascend".
    """
    names = shipped_names()
    wanted = name.upper().removeprefix("ASCEND")
    if wanted not in names:
        fix = f"Choose one of {', '.join(names)}, or give a .toml file."
        raise AscendError(f"There is no chip {name!r}.", fix=fix)
    own = _read_keys(_shipped_files()[wanted])
    core = _read_keys(_FOLDER / "cores" / f"{own.pop('core')}.toml")
    return _make_chip(wanted, wanted, core | own)


def _default_chip() -> Chip:
    return shipped_chip(DEFAULT_CHIP)


def extend_chip(name: str, base: str, changes: Mapping[str, JsonValue]) -> Chip:
    """Returns a shipped chip under a new name, with some of its figures changed."""
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        fix = "Use letters, digits, '.', '_' and '-'."
        raise AscendError(f"a chip cannot be named {name!r}.", fix=fix)
    original = shipped_chip(base)
    chip = _make_chip(name, original.base, {**original.figures(), **changes})
    if chip.name == chip.base and chip.own_changes():
        fix = "Give it a name of its own."
        raise AscendError(f"{name} is the chip that this one extends.", fix=fix)
    if chip.capacity("UB") <= 0:
        raise AscendError("`ub_reserved_kib` must be less than `ub_kib`.")
    return chip


@cache
def _schema() -> type[Table]:
    """Builds the schema of a chip's figures. Rates are divisors, so only a delay may be zero."""
    types: dict[str, Any] = {}
    for key, (least, most) in _SIZES.items():
        types[key] = Annotated[Whole, whole_from(least, most)]
    costs = [f"{name}_{part}" for name in VECTOR_OPERATIONS for part in VectorCost._fields]
    for key in [x.name for x in fields(Speeds)] + costs:
        is_delay = key.endswith(("_cycles", "_us", "_cost"))
        types[key] = Annotated[Number, number_from(0 if is_delay else 0.01, 10**6)]
    for estimate in fields(Estimates):
        types[estimate.name] = Annotated[Whole, whole_from(1, 10**6)]
    return create_model("ChipFigures", __base__=Table, **types)


def _make_chip(name: str, base: str, values: Mapping[str, JsonValue]) -> Chip:
    figures = validate(_schema(), values, _explain).model_dump()
    vector_costs = tuple(
        VectorCost(figures[f"{operation}_cycles"], figures[f"{operation}_latency_cycles"])
        for operation in VECTOR_OPERATIONS
    )
    return Chip(
        name,
        base,
        speeds=Speeds(*(figures[x.name] for x in fields(Speeds))),
        vector_costs=vector_costs,
        estimates=Estimates(*(figures[x.name] for x in fields(Estimates))),
        **{key: figures[key] for key in _SIZES},
    )


def _explain(fault: Violation) -> AscendError:
    if fault.kind == "unknown":
        return AscendError(f"a chip has no `{fault.key}`.", fix=fault.fix)
    return AscendError(f"`{fault.key}` is {fault.found}; give {fault.wanted}.")


def _read_chip(path: Path) -> Chip:
    values = _read_keys(path)
    if not values:
        fix = f'Name a chip to start from, as in extends = "{DEFAULT_CHIP}".'
        raise AscendError(f"{path} is empty.", fix=fix)
    name = str(values.pop("name", re.sub(r"[^\w.-]", "_", path.stem, flags=re.ASCII)[:64]))
    base = str(values.pop("extends", DEFAULT_CHIP))
    try:
        if not is_format(values.pop("format", 1), 1):
            raise AscendError("this version reads chip files of format 1.", fix="Upgrade ling-jax.")
        return extend_chip(name, base, values)
    except AscendError as error:
        raise AscendError(f"{path}: {error.problem}", fix=error.fix) from None


def _read_keys(path: Path) -> dict[str, JsonValue]:
    """Reads a file's keys into one flat table. `exp = {cycles = 2}` stands for `exp_cycles = 2`."""
    values = parse_toml(read_text(path), str(path))
    for key in (*_ORIGINS, *VECTOR_OPERATIONS):
        table = values.get(key)
        if isinstance(table, dict):
            del values[key]
            prefix = "" if key in _ORIGINS else f"{key}_"
            values |= {prefix + name: value for name, value in table.items()}
    return values
