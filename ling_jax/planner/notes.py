"""Says which of a plan's figures are exact, and what the others assume."""

from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.memory import Fit
from ling_jax.planner.stacks import Stack
from ling_jax.planner.steps import deployed_model
from sharding.collectives import Group


def plan_notes(deployment: Deployment, workload: Workload, memory: Fit) -> list[str]:
    layout = deployment.layout
    notes = [
        "Exact: the bytes of weights, caches, activations and kernel workspace, the launches, and "
        "each collective's count and padded bytes. They are read from the compiled steps.",
        "Estimated: balanced bytes, which take routing to be even.",
        "Modelled, and run on no card: every time. Each launch is ling-jax's own, on the timing "
        "model, with routing drawn at random. The idle times leave out the host and sampling.",
        expected_error(deployment.stack),
    ]
    if layout.devices > 1:
        notes.append(
            f"Collectives are in the {deployment.mode.name} mode ({deployment.mode.basis})."
        )
    if layout.ep > 1 and layout.exchange == "all_to_all" and layout.stage_devices == layout.tp:
        notes.append(
            "The experts' exchange is an all-to-all, where the a2 preset has none on one replica. "
            "To compare machines and not exchanges, add exchange=all_gather."
        )
    for level, span in zip(layout.topology.levels, layout.topology.spans, strict=True):
        if level.size > 1 and layout.devices > span // level.size:
            notes.append(
                f"Communication times rest on the {level.name}'s links: {level.gb_per_s:g} GB/s "
                f"at {level.efficiency:.0%} ({level.basis})."
            )
    notes.append("These chips have no native FP8 or FP4.")
    if deployment.weights == "w8a8":
        notes[-1] += " W8A8 is multiplied as int8, with a scale for each token's activations."
    elif deployment.weights != "bfloat16":
        notes[-1] += (
            f" So {deployment.weights} weights are counted as packed, by the published format, and "
            "each matmul's kernel dequantises them."
        )
    if memory.rank_bytes.index_cache:
        notes.append("Assumed: the latents that a token chooses lie at random, over all cp ranks.")
    if deployment.config.yarn and (preset := deployment.preset) and preset.yarn_note:
        notes.append(preset.yarn_note)
    notes += _replicated_axes(deployment)
    if workload.drafts:
        notes.append(f"Assumed: a draft is accepted {workload.acceptance:.0%} of the time.")
    tp_ranks = Group(layout.of_one_stage, layout.degree_axes("tp"))
    if layout.all_reduce == "hierarchical" and tp_ranks.neighbours == 1:
        notes.append("The tp ranks span no cards or servers evenly, so their all-reduce is flat.")
    return notes


def _replicated_axes(deployment: Deployment) -> list[str]:
    """Returns a note for each axis that the model splits less far than the rules ask."""
    partitioning = deployed_model(deployment).partitioning
    notes = []
    for extent in partitioning.extents:
        asked = deployment.layout.ways(extent.axis)
        pieces = partitioning.group(extent.axis).size
        if pieces < asked:
            notes.append(
                f"The {extent.count} {extent.things} are not split {asked} ways: each is held by "
                f"{asked // pieces} ranks."
            )
    return notes


def expected_error(stack: Stack) -> str:
    """Says how far to trust the figures under load."""
    first = stack.constants.first_token_error
    later = stack.constants.token_error
    if first is None or later is None:
        return f"The error under load is not known: no run of {stack.name} on a card is on record."
    return (
        f"Under load, expect an error of {first:.0%} in the first token's time and {later:.0%} in "
        f"the time per token. Those are the medians for {stack.name}, over published runs whose "
        "source was left out of the fit."
    )
