"""Pictures, through matplotlib, which is an extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import new_file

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
    """A user's words, which matplotlib must not take for mathematics."""
    return str(text).replace("$", r"\$")


@contextmanager
def new_figure(path: Path, size: tuple[float, float], overwrite: bool = False) -> Iterator[Any]:
    """A figure of `size` inches, saved at the end. It needs no display."""
    if path.suffix.lower() not in SUFFIXES:
        raise AscendError(f"{path} is not a picture's name. End it in {', '.join(SUFFIXES)}.")
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise AscendError('Pictures need matplotlib. Run: pip install "ling-jax[plot]"') from None
    with new_file(path, overwrite) as staged, rc_context(_STYLE):
        figure = Figure(size, dpi=130, layout="constrained")
        yield figure
        figure.savefig(staged)
