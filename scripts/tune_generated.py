"""Tunes the generated kernels of a model's decode and prefill steps.

python scripts/tune_generated.py --model flash --layout a2 [--store FILE]

The steps are those of bench_whole_step.py. Schedules go to your own store unless one is named.
"""

from pathlib import Path
from typing import Annotated

import typer
from bench_whole_step import CASES, pass_of

import ascend_xla_backend as ascend
from ascend_xla_backend.graph.whole.tuning import tune_generated
from ascend_xla_backend.tuning.store import user_store
from ling_jax.cli.app import run_command
from ling_jax.engine.programs import ascend_step
from ling_jax.planner.inputs import find_deployment
from ling_jax.planner.steps import deployed_model, shapes_of
from sharding import parse_layout


def tune(
    model: Annotated[str, typer.Option(help="A preset, a config or a checkpoint.")] = "flash",
    layout: Annotated[str, typer.Option(help="As for plan.")] = "a2",
    store: Annotated[Path | None, typer.Option(help="A file of schedules.")] = None,
) -> None:
    """Prints each kernel for which a schedule is stored, with its modelled times."""
    deployment = find_deployment(model, parse_layout(layout))
    for step, (title, workload) in CASES.items():
        print(title)
        run = pass_of(deployment, workload, step)
        function = ascend_step(deployed_model(deployment), run.program)
        arguments = shapes_of(deployment, run)
        with ascend.emulate(deployment.chip):
            for x in tune_generated(function, *arguments, store=store or user_store()):
                print(f"  {x.name}: {x.default_us:.1f} to {x.time_us:.1f} us", x.choice, flush=True)


if __name__ == "__main__":
    run_command(tune)
