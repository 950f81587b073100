"""Puts together a deployment's memory, modelled times and launch commands."""

from dataclasses import dataclass

from ling_jax.planner.commands import Command, ling_jax_command, vllm_command
from ling_jax.planner.inputs import Deployment, Workload, check_inputs
from ling_jax.planner.memory import Fit, fit_memory
from ling_jax.planner.servers import Servers, count_servers
from ling_jax.planner.steps import Pass, decode_passes, deployed_model, prefill_passes
from ling_jax.planner.timing import Timing, profile_pass, time_passes
from sharding.collectives import Group


@dataclass(frozen=True)
class Speed:
    """The modelled latencies, and the modelled throughputs of the whole deployment."""

    first_token_ms: float
    time_per_token_ms: float
    tokens_per_step: float  # that a sequence can expect, with its drafts
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    prefill: Timing  # of one prompt on each replica, with nothing else running
    decode_step: Timing


@dataclass(frozen=True)
class Launches:
    """The kernel launches on one rank in one step, with those of the MTP layer."""

    prefill: int
    decode: int


@dataclass(frozen=True)
class Plan:
    """All that the planner reports of one workload on one deployment."""

    deployment: Deployment
    workload: Workload
    memory: Fit
    servers: Servers
    speed: Speed
    launches: Launches
    ling_jax: Command
    vllm_ascend: Command
    notes: list[str]


def make_plan(deployment: Deployment, workload: Workload) -> Plan:
    """Checks the inputs, and plans them."""
    check_inputs(deployment, workload)
    memory = fit_memory(deployment, workload)
    return Plan(
        deployment,
        workload,
        memory,
        count_servers(deployment, workload, memory),
        model_speed(deployment, workload),
        _count_launches(deployment, workload),
        ling_jax_command(deployment, workload),
        vllm_command(deployment, workload),
        _notes(deployment, workload, memory),
    )


def model_speed(deployment: Deployment, workload: Workload) -> Speed:
    """Times one prompt's prefill and one decode step, and derives the throughputs."""
    prompt = {run: count for passes, count in _chunks(deployment, workload) for run in passes}
    decode = dict.fromkeys(decode_passes(deployment.layout, workload), 1)
    prefill = time_passes(deployment, prompt, workload.overlap)
    step = time_passes(deployment, decode, workload.overlap)
    tokens = sum(workload.acceptance**accepted for accepted in range(workload.drafts + 1))
    prompts = min(deployment.layout.dp, workload.concurrency)
    return Speed(
        first_token_ms=prefill.total_ms,
        time_per_token_ms=step.total_ms / tokens,
        tokens_per_step=tokens,
        prefill_tokens_per_s=1000 * prompts * workload.prompt_tokens / prefill.total_ms,
        decode_tokens_per_s=1000 * workload.concurrency * tokens / step.total_ms,
        prefill=prefill,
        decode_step=step,
    )


def _chunks(deployment: Deployment, workload: Workload) -> list[tuple[list[Pass], int]]:
    """Returns the passes of each kind of chunk in a prompt, and how many chunks are of that kind.

    A chunk's time is linear in its position, so the middle one represents all that are full.
    """
    size = workload.batched_tokens
    full, rest = divmod(workload.prompt_tokens, size)
    middle = (full - 1) * size // 2
    return [
        (prefill_passes(deployment.layout, workload, length, position), count)
        for length, position, count in ((size, middle, full), (rest, full * size, 1))
        if length and count
    ]


def _count_launches(deployment: Deployment, workload: Workload) -> Launches:
    def count(passes: list[Pass]) -> int:
        return sum(profile_pass(deployment, run).launches for run in passes)

    first_chunk, _ = _chunks(deployment, workload)[0]
    return Launches(count(first_chunk), count(decode_passes(deployment.layout, workload)))


def _notes(deployment: Deployment, workload: Workload, memory: Fit) -> list[str]:
    """Returns sentences that say which figures are exact, and what the others assume."""
    layout = deployment.layout
    notes = [
        "Exact: the bytes of weights, caches, activations and kernel workspace, the launches, and "
        "each collective's count and padded bytes. They are read from the compiled steps.",
        "Estimated: balanced bytes, which take routing to be even.",
        "Modelled, and run on no card: every time. Each launch is ling-jax's own, on the timing "
        "model, with routing drawn at random. The host and sampling are left out.",
    ]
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
    if (
        layout.all_reduce == "hierarchical"
        and Group(layout, layout.degree_axes("tp")).neighbours == 1
    ):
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
