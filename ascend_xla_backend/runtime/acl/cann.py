"""Finds Huawei's toolkit, the Compute Architecture for Neural Networks (CANN)."""

import os
from dataclasses import dataclass
from pathlib import Path

from ascend_xla_backend.errors import DeviceError

_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")  # CANN's set_env.sh sets both
USUAL_FOLDERS = (
    "/usr/local/Ascend/cann",
    "/usr/local/Ascend/ascend-toolkit/latest",
    "~/Ascend/cann",
    "~/Ascend/ascend-toolkit/latest",
)


@dataclass(frozen=True)
class Cann:
    """An installation of CANN."""

    home: Path

    @property
    def compiler(self) -> Path:
        return self.home / "bin" / "bisheng"

    def library(self, name: str) -> Path:
        return self.home / "lib64" / f"lib{name}.so"


def find_cann() -> Cann:
    """Returns the installation that the environment names, or else one in a usual place."""
    for variable in _VARIABLES:
        if folder := os.environ.get(variable):
            if cann := _installed_in(folder):
                return cann
            raise DeviceError(
                f"CANN is not in {folder}, which {variable} names: it has no lib64/libascendcl.so.",
                fix="Source CANN's set_env.sh, which sets that variable.",
            )
    for folder in USUAL_FOLDERS:
        if cann := _installed_in(folder):
            return cann
    raise DeviceError(
        "CANN, Huawei's toolkit for Ascend cards, was not found.",
        fix="Install version 8.5 or later and source its set_env.sh, or set ASCEND_HOME_PATH. "
        "With no card, choose the device `emulator`.",
    )


def _installed_in(folder: str) -> Cann | None:
    # Unlike Path's methods, these raise nothing for an unknown user or an unreadable folder.
    cann = Cann(Path(os.path.expanduser(folder)).absolute())  # noqa: PTH111
    return cann if os.path.isfile(cann.library("ascendcl")) else None  # noqa: PTH113
