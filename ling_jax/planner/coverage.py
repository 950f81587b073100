"""The operator-gap report for a model: what Ascend lacks for its steps, from its config alone."""

import jax
import numpy as np

import ascend_xla_backend as ascend
from ascend_xla_backend.graph.whole.gap_report import GapReport
from ling_jax.engine import programs
from ling_jax.engine.images import pack_patches
from ling_jax.engine.limits import page_size
from ling_jax.engine.modelled import profile_step
from ling_jax.models.registry import read_image_processor
from ling_jax.modules.cache import CacheSize
from ling_jax.planner.inputs import Deployment, Workload, check_inputs
from ling_jax.planner.steps import (
    Pass,
    arguments_of,
    compile_pass,
    decode_passes,
    deployed_model,
    for_every_replica,
    prefill_passes,
    shapes_of,
)

IMAGE_SIDE = 32  # in tokens


def model_coverage(deployment: Deployment, workload: Workload) -> list[GapReport]:
    """Returns a report for each pass of a prefill step and of a decode step, and for a tower."""
    check_inputs(deployment, workload)
    layout = deployment.layout
    length = min(workload.prompt_tokens, workload.batched_tokens)
    steps = {
        "prefill": prefill_passes(layout, workload, length, position=0),
        "decode": decode_passes(layout, workload),
    }
    reports = [
        _report(deployment, run, f"The {step} step" + ("'s drafting" if number else ""))
        for step, passes in steps.items()
        for number, run in enumerate(passes)
    ]
    return [*reports, tower_report(deployment)] if deployment.config.takes_images else reports


def tower_report(deployment: Deployment) -> GapReport:
    """Returns the report for a vision tower, on one square image."""
    layout = deployment.layout
    model = deployed_model(deployment)
    processor = read_image_processor(model.config, folder=None)
    side = IMAGE_SIDE * processor.token_side
    pixels = np.zeros((side, side, 3), np.uint8)
    patches = pack_patches(processor, [pixels], IMAGE_SIDE**2, replicas=1)
    held = programs.weights_of(model), model.cache_shapes(CacheSize(1, 1, page_size(layout)))
    shapes = jax.tree.map(lambda x: for_every_replica(x, layout), (patches,))

    name = f"The vision tower at {side} x {side} pixels"
    function = programs.ascend_step(model, programs.encode_image)
    with ascend.emulate(deployment.chip):
        if gaps := ascend.coverage(function, *held, shapes):
            return GapReport(name, gaps, None)
        executable = function.compile(*held, shapes)
    return GapReport(name, [], profile_step(executable, (*held, (patches,)), layout))


def _report(deployment: Deployment, run: Pass, name: str) -> GapReport:
    function = programs.ascend_step(deployed_model(deployment), run.program, run.drafts)
    with ascend.emulate(deployment.chip):
        if gaps := ascend.coverage(function, *shapes_of(deployment, run)):
            return GapReport(name, gaps, None)
    executable = compile_pass(deployment, run)
    return GapReport(
        name, [], profile_step(executable, arguments_of(deployment, run), deployment.layout)
    )
