"""Writes the plug-in as a folder that pip installs."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import ascend_xla_backend as ascend
from ascend_xla_backend.exporting import write_checked_library
from ling_common.atomic import new_folder
from ling_jax.errors import LingError
from ling_jax.kernels.delta_rule.packed.recurrent import LINE
from ling_jax.plug_in.examples import chunked_arguments, recurrent_arguments
from ling_jax.plug_in.kernels import CAPACITY, KdaShape, compile_functions, schedule_for

PACKAGE = "ling_kda"
FORMAT = 1  # of kernels.json

_TEMPLATE = Path(__file__).with_name("template")


def write_plug_in(folder: Path, shape: KdaShape, chip: ascend.Chip) -> None:
    """Compiles and checks the kernels, and writes the package into a new or empty folder."""
    schedule = schedule_for(shape, chip)
    kernels = {
        "format": FORMAT,
        "heads": shape.heads,
        "head_dim": shape.head_dim,
        "chunk": schedule.chunk,
        "lowest_gate": schedule.lowest_gate,
        "line": LINE,
        **asdict(CAPACITY),
    }
    with new_folder(folder, LingError, may_be_empty=True) as staged:
        library = staged / PACKAGE / "library"
        library.mkdir(parents=True)
        for path in filter(Path.is_file, _TEMPLATE.glob("**/*")):
            if path.suffix != ".pyc":
                shutil.copyfile(path, staged / path.relative_to(_TEMPLATE))
        (staged / PACKAGE / "kernels.json").write_text(json.dumps(kernels, indent=1) + "\n")
        chunked, recurrent = compile_functions(shape, chip)
        lengths = [2 * schedule.chunk + 1, 0, 1]
        functions = {
            "chunk_kda": (chunked, chunked_arguments(lengths, schedule.chunk)),
            "recurrent_kda": (recurrent, recurrent_arguments([2, 0, 1], shape)),
        }
        write_checked_library(library, PACKAGE, functions)
