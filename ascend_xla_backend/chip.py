"""Chips, read from data files."""

import tomllib
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from ascend_xla_backend.errors import AscendError

DEFAULT_CHIP = "910B3"
_FOLDER = Path(__file__).with_name("chips")


@dataclass(frozen=True)
class Chip:
    """One device. A group is one cube core with two vector cores."""

    name: str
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


def chip_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def find_chip(chip: str | Chip) -> Chip:
    if isinstance(chip, Chip):
        return chip
    wanted = str(chip).upper().removeprefix("ASCEND")
    if wanted not in chip_names():
        raise AscendError(f"There is no chip {chip!r}. Choose one of {', '.join(chip_names())}.")
    return _shipped(wanted)


@cache
def _shipped(name: str) -> Chip:
    values = _read(_FOLDER / f"{name}.toml")
    values = _read(_FOLDER / "cores" / f"{values['core']}.toml") | values
    return Chip(name, *(values[field.name] for field in fields(Chip)[1:]))


def _read(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))
