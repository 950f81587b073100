"""Draws pictures with matplotlib, which is an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import new_file, require_new

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
}


def plain_label(text: object) -> str:
    """Escapes a user's words, so that matplotlib does not take them for mathematics."""
    return str(text).replace("$", r"\$")


def check_picture(path: Path, overwrite: bool) -> None:
    """Refuses what `new_figure` would, so that a command can do so before its long part."""
    if path.suffix.lower() not in SUFFIXES:
        raise AscendError(
            f"{path} is not a picture's name.", fix=f"End it in {', '.join(SUFFIXES)}."
        )
    if not find_spec("matplotlib"):
        raise AscendError("Pictures need matplotlib.", fix='Run: pip install "ling-jax[plot]"')
    require_new(path, overwrite=overwrite)


@contextmanager
def new_figure(
    path: Path, size: tuple[float, float], overwrite: bool = False
) -> Iterator["Figure"]:
    """Yields a figure of `size` inches, and saves it at the end. It needs no display."""
    check_picture(path, overwrite)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with new_file(path, overwrite=overwrite) as staged, rc_context(_STYLE):
        figure = Figure(size, dpi=130, layout="constrained")
        yield figure
        figure.savefig(staged)
