"""Models whole steps of Ling-3.0-flash on Ascend: their launches, collectives and times.

python scripts/bench_whole_step.py
python scripts/bench_whole_step.py --step one --profile --trace one.json

There are no drafts, and the times leave out communication.
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ascend_xla_backend.files import require_new
from ascend_xla_backend.timing.executable_report import format_executable_profile
from ling_jax import LingError
from ling_jax.cli.app import run_command
from ling_jax.engine.modelled import profile_step
from ling_jax.planner.inputs import Deployment, Workload, check_inputs, find_deployment
from ling_jax.planner.report import table
from ling_jax.planner.steps import Pass, arguments_of, compile_pass, decode_passes, prefill_passes
from sharding import parse_layout


class Step(StrEnum):
    ONE = "one"
    MANY = "many"
    PREFILL = "prefill"


TOKENS = 8192
CASES = {
    Step.ONE: ("A token, one sequence of 1,280", Workload(1280, 1, TOKENS, drafts=0)),
    Step.MANY: ("A token, 32 sequences of 8,192", Workload(TOKENS, 32, TOKENS, drafts=0)),
    Step.PREFILL: ("First token of 8,192", Workload(TOKENS, 1, TOKENS, drafts=0)),
}


def bench(
    steps: Annotated[
        list[Step] | None, typer.Option("--step", help="Repeatable; else all.")
    ] = None,
    model: Annotated[str, typer.Option(help="A preset, a config or a checkpoint.")] = "flash",
    layout: Annotated[str, typer.Option(help="As for plan.")] = "a2",
    weights: Annotated[str, typer.Option(help="As for plan.")] = "bfloat16",
    profile: Annotated[bool, typer.Option(help="Print each step's whole profile.")] = False,
    explain: Annotated[int, typer.Option(min=0, help="Profile so many kernels alone.")] = 0,
    exact: Annotated[bool, typer.Option(help="Simulate every layer and launch whole.")] = False,
    trace: Annotated[Path | None, typer.Option(help="A .json trace of one --step.")] = None,
) -> None:
    """Prints a row for each step. With --explain, the longest kernels say what limits them."""
    chosen = steps or list(Step)
    if trace and len(chosen) > 1:
        raise LingError("A trace is of one step. Name it with --step.")
    if trace:
        require_new(trace, overwrite=False)
    deployment = find_deployment(model, parse_layout(layout), weights=weights)
    rows = [["Modelled", "launches", "collectives", "ms", "launching", "roofline", "bytes alone"]]
    for step in chosen:
        title, workload = CASES[step]
        run = pass_of(deployment, workload, step)
        executable = compile_pass(deployment, run)
        found = profile_step(executable, arguments_of(deployment, run), deployment.layout, exact)
        times_us = found.time_us, found.launch_us, found.roofline_us, found.hbm_roofline_us
        counts = f"{found.launches:,}", f"{found.collectives:,}"
        rows.append([title, *counts, *(f"{x / 1000:,.2f}" for x in times_us)])
        if profile:
            print(title, format_executable_profile(found, len(found.by_kernel)), "", sep="\n")
        for kernel in found.by_kernel[:explain]:
            print(kernel.slowest_launch(), end="\n\n")
        if trace:
            found.write_trace(trace)
    print(*table(rows, "<>>>>>>"), sep="\n")


def pass_of(deployment: Deployment, workload: Workload, step: Step) -> Pass:
    check_inputs(deployment, workload)
    if step is Step.PREFILL:
        return prefill_passes(deployment.layout, workload, TOKENS, position=0)[0]
    return decode_passes(deployment.layout, workload)[0]


if __name__ == "__main__":
    run_command(bench)
