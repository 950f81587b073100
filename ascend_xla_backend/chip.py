"""Chips, read from data files: those in chips/, or a user's own that extends one of them."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import read_text

DEFAULT_CHIP = "910B3"
_FOLDER = Path(__file__).with_name("chips")
# What a chip file may set, and the range that the compiler and the emulator can work with.
_RANGES = {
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
    "pipe_flags": (2, 16),
    "core_flags": (2, 16),
    "core_flag_depth": (1, 255),
    "queue_depth": (2, 256),
}
# A chip file may sort its figures into these tables, by where they come from.
_ORIGINS = ("published", "fitted", "assumed")


@dataclass(frozen=True)
class Speeds:
    """What the timing model knows of a chip. A rate is in bytes a cycle.

    chips/cores/dav-c220.toml says what each figure means, and where it comes from.
    """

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


# The model divides by a rate, so only a cost or a delay may be zero.
_SPEED_RANGES = {
    field.name: (0 if field.name.endswith(("_cycles", "_us", "_cost")) else 0.01, 10**6)
    for field in fields(Speeds)
}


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

    def capacity(self, buffer: str) -> int:
        """The bytes of an on-core buffer that a kernel may use."""
        reserved = self.ub_reserved_kib if buffer == "UB" else 0
        return int(getattr(self, f"{buffer.lower()}_kib") - reserved) * 1024

    def changes(self) -> dict[str, float]:
        """Where it differs from its base."""
        base = shipped_chip(self.base)._figures()
        return {key: value for key, value in self._figures().items() if value != base[key]}

    def _figures(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in _RANGES} | vars(self.speeds)


ChipLike = str | os.PathLike[str] | Chip


def find_chip(chip: ChipLike) -> Chip:
    """By name, or from a .toml file."""
    if isinstance(chip, Chip):
        return chip
    if isinstance(chip, os.PathLike) or str(chip).lower().endswith(".toml"):
        return _read_chip(Path(chip))
    return shipped_chip(str(chip))


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


@cache
def shipped_chip(name: str) -> Chip:
    names = shipped_names()
    wanted = name.upper().removeprefix("ASCEND")
    if wanted not in names:
        raise AscendError(
            f"There is no chip {name!r}. Choose one of {', '.join(names)}, or give a .toml file."
        )
    values = _read(_FOLDER / f"{wanted}.toml")
    values |= _read(_FOLDER / "cores" / f"{values.pop('core')}.toml")
    speeds = Speeds(**{key: float(values.pop(key)) for key in _SPEED_RANGES})
    return Chip(wanted, wanted, speeds=speeds, **values)


def extend_chip(name: str, base: str, changes: Mapping[str, Any]) -> Chip:
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise AscendError(
            f"a chip cannot be named {name!r}. Use letters, digits, '.', '_' and '-'."
        )
    for key, value in changes.items():
        _check_figure(key, value)
    original = shipped_chip(base)
    sizes: dict[str, Any] = {key: int(value) for key, value in changes.items() if key in _RANGES}
    speeds = {key: float(value) for key, value in changes.items() if key not in _RANGES}
    chip = replace(original, name=name, speeds=replace(original.speeds, **speeds), **sizes)
    if chip.name == chip.base and chip != original:
        raise AscendError(f"{name} is the chip that this one extends. Give it a name of its own.")
    if chip.capacity("UB") <= 0:
        raise AscendError("`ub_reserved_kib` must be less than `ub_kib`.")
    return chip


def _check_figure(key: str, value: Any) -> None:
    ranges = _RANGES | _SPEED_RANGES
    if key not in ranges:
        raise AscendError(f"a chip has no `{key}`. The keys are {', '.join(ranges)}.")
    (least, most), is_whole = ranges[key], key in _RANGES
    if type(value) not in (int, float) or not least <= value <= most or (is_whole and value % 1):
        kind = "a whole number" if is_whole else "a number"
        raise AscendError(f"`{key}` is {value!r}; give {kind} from {least} to {most}.")


def _read_chip(path: Path) -> Chip:
    values = _read(path)
    name, base = values.pop("name", path.stem), values.pop("extends", DEFAULT_CHIP)
    try:
        if values.pop("format", 1) != 1:
            raise AscendError("this version reads chip files of format 1. Upgrade ling-jax.")
        return extend_chip(str(name), str(base), values)
    except AscendError as error:
        raise AscendError(f"{path}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise AscendError(f"{path} is not valid TOML: {error}.") from None
    for origin in _ORIGINS:
        if isinstance(values.get(origin), dict):
            values |= values.pop(origin)
    return values
