"""The operator-gap report for a model: what Ascend lacks for its steps, from its config alone."""

import ascend_xla_backend as ascend
from ascend_xla_backend.graph.whole.gap_report import GapReport
from ling_jax.engine import programs
from ling_jax.engine.modelled import profile_step
from ling_jax.planner.inputs import Deployment, Workload, check_inputs
from ling_jax.planner.steps import (
    Pass,
    arguments_of,
    compile_pass,
    decode_passes,
    deployed_model,
    prefill_passes,
    shapes_of,
)


def model_coverage(deployment: Deployment, workload: Workload) -> list[GapReport]:
    """Returns a report for each pass of a prefill step and of a decode step."""
    check_inputs(deployment, workload)
    layout = deployment.layout
    length = min(workload.prompt_tokens, workload.batched_tokens)
    steps = {
        "prefill": prefill_passes(layout, workload, length, position=0),
        "decode": decode_passes(layout, workload),
    }
    return [
        _report(deployment, run, f"The {step} step" + ("'s drafting" if number else ""))
        for step, passes in steps.items()
        for number, run in enumerate(passes)
    ]


def _report(deployment: Deployment, run: Pass, name: str) -> GapReport:
    function = programs.ascend_step(deployed_model(deployment), run.program, run.drafts)
    with ascend.emulate(deployment.chip):
        if gaps := ascend.coverage(function, *shapes_of(deployment, run)):
            return GapReport(name, gaps, None)
    executable = compile_pass(deployment, run)
    return GapReport(
        name, [], profile_step(executable, arguments_of(deployment, run), deployment.layout)
    )
