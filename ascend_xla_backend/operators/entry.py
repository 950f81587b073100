"""Opens a packaged operator."""

import json
import os
from functools import partial
from pathlib import Path

from ascend_xla_backend.chip import extend_chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import read_text
from ascend_xla_backend.graph.tiled import tile
from ascend_xla_backend.jax_types import Function, PyTree
from ascend_xla_backend.operators.maths import function_of
from ascend_xla_backend.operators.specification import read_specification

FORMAT = 1
MANIFEST = "operator.json"


def load_operator(folder: str | os.PathLike[str]) -> Function:
    """Loads the function in a package from `build`, with its tuned schedule.

    It takes just the shapes and dtypes that were verified. If the request named a Python function,
    loading runs the package's copy of that file, as importing would.
    """
    path = Path(folder, MANIFEST)
    text = read_text(path)
    try:
        manifest = json.loads(text)
        if manifest["format"] != FORMAT:
            raise AscendError(f"{path} is not of format {FORMAT}.", fix="Upgrade ling-jax.")
        specification = read_specification(manifest["specification"])
        chip = manifest["chip"]
        target = extend_chip(chip["name"], chip["base"], chip["changes"])
        wide = manifest["wide"]
        schedule = manifest["schedule"]
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError):
        raise AscendError(f"{path} is damaged.", fix="Build the operator again.") from None
    function = function_of(specification, Path(folder))

    def checked(*arrays: PyTree, **named: PyTree) -> PyTree:
        for name, x in (*zip(specification.inputs, arrays, strict=False), *named.items()):
            wanted = specification.inputs.get(name)
            dtype = str(getattr(x, "dtype", type(x).__name__))
            shape = getattr(x, "shape", ())
            if wanted and (dtype, shape) != (wanted.dtype, wanted.shape):
                raise AscendError(
                    f"`{name}` is {dtype}{list(shape)}, but this operator was built for "
                    f"{wanted.dtype}{list(wanted.shape)}.",
                    fix="Build another, or use ascend.tile.",
                )
        return function(*arrays, **named)

    checked.__name__ = function.__name__
    return partial(tile(checked, target=target, wide=wide), schedule=schedule)
