"""Stage 7. Gate: the packaged entry point gives the verified results and time, and exports."""

import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp

from ascend_xla_backend.calls import Call, recording
from ascend_xla_backend.exporting import export
from ascend_xla_backend.files import Json
from ascend_xla_backend.graph.plan import PlainSchedule
from ascend_xla_backend.graph.whole.jitted import jit
from ascend_xla_backend.jax_types import Function
from ascend_xla_backend.operators import entry
from ascend_xla_backend.operators.accuracy import Case
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Job, Needs, TuningResult
from ascend_xla_backend.operators.maths import source_file
from ascend_xla_backend.operators.report import PICTURE, TRACE, format_report
from ascend_xla_backend.operators.state import as_json
from ascend_xla_backend.timing.api import profile
from ascend_xla_backend.timing.picture import MAX_LAUNCHES, write_picture
from ascend_xla_backend.timing.trace import write_trace
from ascend_xla_backend.tuning.verify import error_of

FAILURE = "package"
LIBRARY = "library"
_ENTRY_POINT = '''\
"""`from package import {name}`, with the folder above this one on the path."""

from pathlib import Path as _Path

from ascend_xla_backend import load_operator as _load_operator

{name} = _load_operator(_Path(__file__).parent)
'''


def needs(job: Job) -> Needs:
    sources = [path.read_bytes() for path in _sources(job)]
    earlier = job.made_by("specify", "reference", "design", "tune")
    # Naming the library makes a resumed build add it to a package that has none.
    return earlier, sources, job.chip, _can_draw(), LIBRARY


def run(job: Job, folder: Path) -> str:
    tuning = job.artefact("tune", "tuning.json", TuningResult)
    case = next(job.cases())
    _write_entry_point(job, folder, tuning.schedule)
    case.save(folder / "vectors.npz")

    calls: list[Call] = []
    operator = entry.load_operator(folder)
    with recording(calls, job.chip):
        results = jax.tree.leaves(operator(*map(jnp.asarray, case.inputs)))
    shapes = [[x.shape for x in arrays] for arrays in (results, case.expected)]
    profiles = [profile(call.program) for call in calls]
    is_alike = shapes[0] == shapes[1] and sum(x.time_us for x in profiles) == tuning.time_us
    if not is_alike or error_of(results, case.expected, job.has_ties) > job.tolerance:
        message = "the packaged function does not give the results and the time that were verified."
        raise GateError("package", message, "Make it depend only on its arguments and its file.")
    for call in calls:
        export(call.program, folder / "kernels" / call.program.name, call.operands)
    _write_library(job, folder / LIBRARY, operator, case)

    write_trace(profiles, folder / TRACE, False)
    if _can_draw():
        slowest = sorted(profiles, key=lambda x: -x.time_us)[:MAX_LAUNCHES]
        write_picture([x for x in profiles if x in slowest], folder / PICTURE, False)
    report = format_report(job, tuning, profiles, _can_draw())
    (folder / "report.md").write_text(report, encoding="utf-8", errors="replace")
    names = ", ".join(x.program.name for x in calls)
    return f"Exported {names}, with a library, an entry point and a report."


def _write_library(job: Job, folder: Path, operator: Function, case: Case) -> None:
    """Exports the whole operator as one function, in which kernels may share a launch."""
    whole = jit(operator, target=job.chip)
    results = jax.tree.leaves(whole(*case.inputs))
    if error_of(results, case.expected, job.has_ties) > job.tolerance:
        message = "the operator as one library does not give the results that were verified."
        raise GateError("package", message, "Report this as a fault of the compiler.")
    executable = replace(whole.compile(*case.inputs), name=str(job.specification.name))
    export(executable, folder, case.inputs)


def _can_draw() -> bool:
    return find_spec("matplotlib") is not None


def _sources(job: Job) -> list[Path]:
    """Lists the function's file, then the modules beside it that have been imported."""
    if not (main := source_file(job.specification, job.request.folder)):
        return []
    files = (getattr(sys.modules.get(x.stem), "__file__", None) for x in main.parent.glob("*.py"))
    beside = {Path(x) for x in files if x and Path(x).parent == main.parent}
    return [main, *sorted(beside - {main})]


def _write_entry_point(job: Job, folder: Path, schedule: PlainSchedule) -> None:
    specification = job.specification
    chip = job.chip
    if sources := _sources(job):
        (folder / "source").mkdir()
        for path in sources:
            shutil.copyfile(path, folder / "source" / path.name)
        function = str(specification.function).rpartition(":")[2]
        specification = replace(specification, function=f"source/{sources[0].name}:{function}")
    manifest: Json = {
        "format": entry.FORMAT,
        "specification": specification.as_data(),
        "chip": {"name": chip.name, "base": chip.base, "changes": chip.changes()},
        "wide": job.widenings[-1],
        "schedule": schedule,
    }
    (folder / entry.MANIFEST).write_text(as_json(manifest))
    (folder / "__init__.py").write_text(_ENTRY_POINT.format(name=specification.name))
