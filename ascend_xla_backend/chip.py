"""Chips, read from data files: those in chips/, or a user's own that extends one of them."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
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

    def capacity(self, buffer: str) -> int:
        """The bytes of an on-core buffer that a kernel may use."""
        reserved = self.ub_reserved_kib if buffer == "UB" else 0
        return int(getattr(self, f"{buffer.lower()}_kib") - reserved) * 1024

    def changes(self) -> dict[str, int]:
        """Where it differs from its base."""
        base = shipped_chip(self.base)
        return {
            key: getattr(self, key) for key in _RANGES if getattr(self, key) != getattr(base, key)
        }


ChipLike = str | os.PathLike[str] | Chip


def find_chip(chip: ChipLike) -> Chip:
    """By name, or from a .toml file."""
    if isinstance(chip, Chip):
        return chip
    if isinstance(chip, os.PathLike) or str(chip).lower().endswith(".toml"):
        return _read_chip(Path(chip))
    return shipped_chip(str(chip))


@cache
def shipped_chip(name: str) -> Chip:
    names = sorted(path.stem for path in _FOLDER.glob("*.toml"))
    wanted = name.upper().removeprefix("ASCEND")
    if wanted not in names:
        raise AscendError(
            f"There is no chip {name!r}. Choose one of {', '.join(names)}, or give a .toml file."
        )
    values = _read(_FOLDER / f"{wanted}.toml")
    values |= _read(_FOLDER / "cores" / f"{values.pop('core')}.toml")
    return Chip(wanted, wanted, **values)


def extend_chip(name: str, base: str, changes: Mapping[str, Any]) -> Chip:
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise AscendError(
            f"a chip cannot be named {name!r}. Use letters, digits, '.', '_' and '-'."
        )
    for key, value in changes.items():
        if key not in _RANGES:
            raise AscendError(f"a chip has no `{key}`. The keys are {', '.join(_RANGES)}.")
        least, most = _RANGES[key]
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise AscendError(f"`{key}` is {value!r}; give a whole number from {least} to {most}.")
    original = shipped_chip(base)
    chip = replace(original, name=name, **{key: int(value) for key, value in changes.items()})  # type: ignore[arg-type]
    if chip.name == chip.base and chip != original:
        raise AscendError(f"{name} is the chip that this one extends. Give it a name of its own.")
    if chip.capacity("UB") <= 0:
        raise AscendError("`ub_reserved_kib` must be less than `ub_kib`.")
    return chip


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
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise AscendError(f"{path} is not valid TOML: {error}.") from None
