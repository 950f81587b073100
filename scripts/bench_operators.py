"""Builds the example operators, and sets their modelled times beside the hand-written kernels'."""

import json
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from flash_attention import flash_attention

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.tuning.journal import Journal
from ascend_xla_backend.tuning.space import Space, schedules_in
from ascend_xla_backend.tuning.sweep import Problem, Trial, ranked, sweep
from ling_jax.tuning.workloads import WORKLOADS, Workload

EXAMPLES = Path(__file__).parents[1] / "examples" / "operators"
BY_HAND: dict[str, Callable[[], Workload]] = {
    "attention": flash_attention,
    "matmul": WORKLOADS["matmul"],
    "recurrent_kda": WORKLOADS["kda_decode"],
}
LARGE = "large_matmul"  # only tuned: its reference and its checks would take minutes


def best(problem: Problem, space: Space) -> Trial:
    return ranked(sweep(problem, schedules_in(space), Journal()))[0]


def by_hand(workload: Workload, chip: str) -> float:
    problem = Problem(workload.function, workload.arguments, find_chip(chip), {})
    return best(problem, workload.space).time_us or 0


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def row(name: str, chip: str, ours: float, roofline: float, hand: float | None, *more: str) -> str:
    beside = (f"{hand:,.1f}", f"{ours / hand:.2f}") if hand else ("", "")
    return f"| {' | '.join((name, chip, f'{ours:,.1f}', f'{roofline:,.1f}', *beside, *more))} |"


def built(name: str, folder: Path) -> str:
    command = [sys.executable, "-m", "ascend_xla_backend", "build", str(EXAMPLES / f"{name}.toml")]
    start, used = time.monotonic(), cpu_seconds()
    ending = subprocess.run([*command, "--out", str(folder)], capture_output=True, text=True)
    seconds = f"{time.monotonic() - start:.0f}", f"{cpu_seconds() - used:.0f}"
    if ending.returncode:
        sys.exit(ending.stderr)
    tuning = json.loads((folder / "tune" / "tuning.json").read_text())
    chip = json.loads((folder / "specify" / "specification.json").read_text())["chip"]
    hand = by_hand(BY_HAND[name](), chip) if name in BY_HAND else None
    error = f"{max(tuning['errors'].values()):.0e}"
    return row(name, chip, tuning["time_us"], tuning["roofline_us"], hand, error, *seconds)


def large_matmul(size: int = 6144, chip: str = "910_9382") -> str:
    workload = WORKLOADS["matmul"](size, size, size, "float16")
    tiled = ascend.tile(runpy.run_path(str(EXAMPLES / "functions.py"))["matmul"], target=chip)
    arrays = workload.arguments
    schedule = best(Problem(tiled, arrays, find_chip(chip), {}), tiled.space(*arrays)).schedule
    [profile] = map(ascend.profile, ascend.compile(partial(tiled, **schedule), *arrays))
    return row(
        LARGE, chip, profile.time_us, profile.roofline_us, by_hand(workload, chip), *[""] * 3
    )


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Examples; else all of them.")] = None,
    out: Annotated[Path | None, typer.Option(help="Keep the builds in this folder.")] = None,
) -> None:
    """Print a Markdown table. Times in us are modelled; those in s are this machine's."""
    known = [*sorted(path.stem for path in EXAMPLES.glob("*.toml")), LARGE]
    if unknown := set(names or ()) - set(known):
        sys.exit(f"error: there is no {min(unknown)}. Choose from {', '.join(known)}.")
    print("| Operator | Chip | us | Roofline | By hand | Ratio | Error | Wall s | CPU s |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or known:
            folder = (out or Path(scratch)) / name
            print(large_matmul() if name == LARGE else built(name, folder), flush=True)


if __name__ == "__main__":
    typer.run(main)
