"""Puts together a deployment's memory, modelled times, behaviour under load and launch commands."""

from collections import Counter
from dataclasses import dataclass

from ling_jax.planner.commands import Commands, launch_commands
from ling_jax.planner.costs import pass_costs
from ling_jax.planner.inputs import Deployment, Workload, check_inputs
from ling_jax.planner.load import Load, serve
from ling_jax.planner.memory import Fit, cache_size, fit_memory
from ling_jax.planner.notes import plan_notes
from ling_jax.planner.samples import chosen_steps, passes_in, take_samples
from ling_jax.planner.servers import Servers, count_servers
from ling_jax.planner.steps import Pass, decode_passes, middle_chunk, prefill_passes
from ling_jax.planner.timing import Timing, time_passes
from ling_jax.planner.traffic import NO_LIMITS, LatencyLimits, Traffic, default_traffic
from sharding.cost import startup_us
from sharding.topology import published_startups_us


@dataclass(frozen=True)
class Speed:
    """The modelled times of kernels and collectives alone, on an idle deployment."""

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
class Startup:
    """How far the idle time per token rests on the time that a collective takes to start.

    Attributes:
        published_us: The least and the most that any source gives.
        time_per_token_ms: What either would make it.
    """

    collectives: int
    assumed_us: float  # their mean
    published_us: tuple[float, float]
    time_per_token_ms: tuple[float, float]


@dataclass(frozen=True)
class Plan:
    """All that the planner reports of one workload on one deployment."""

    deployment: Deployment
    workload: Workload
    traffic: Traffic
    limits: LatencyLimits
    memory: Fit
    servers: Servers
    speed: Speed
    startup: Startup
    launches: Launches
    load: Load
    commands: Commands
    notes: list[str]


def make_plan(
    deployment: Deployment,
    workload: Workload,
    traffic: Traffic | None = None,
    limits: LatencyLimits = NO_LIMITS,
) -> Plan:
    """Checks the inputs, and plans them. By default the traffic is a closed loop."""
    check_inputs(deployment, workload)
    traffic = traffic or default_traffic(workload)
    idle = [*_prompt_passes(deployment, workload), *decode_passes(deployment.layout, workload)]
    loaded = passes_in(chosen_steps(deployment, workload, traffic))
    pass_costs(deployment, idle + loaded, workload.overlap)  # all at once, which is quicker
    memory = fit_memory(deployment, workload)
    speed = model_speed(deployment, workload)
    return Plan(
        deployment,
        workload,
        traffic,
        limits,
        memory,
        count_servers(deployment, workload, memory),
        speed,
        _startup(deployment, speed),
        _count_launches(deployment, workload),
        model_load(deployment, workload, traffic, memory, limits),
        launch_commands(deployment, workload, traffic.shares_prefixes, memory.cache_room),
        plan_notes(deployment, workload, memory),
    )


def model_speed(deployment: Deployment, workload: Workload) -> Speed:
    """Times one prompt's prefill and one decode step, and derives the throughputs."""
    decode = Counter(decode_passes(deployment.layout, workload))
    prefill = time_passes(deployment, _prompt_passes(deployment, workload), workload.overlap)
    step = time_passes(deployment, decode, workload.overlap)
    tokens = workload.tokens_per_step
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


def model_load(
    deployment: Deployment, workload: Workload, traffic: Traffic, memory: Fit, limits: LatencyLimits
) -> Load:
    """Simulates the traffic, with steps timed from Executables and the caches that fit."""
    samples = take_samples(deployment, workload, traffic)
    size = cache_size(deployment, workload, memory, traffic.shares_prefixes)
    return serve(deployment, workload, traffic, samples, size, limits)


def _prompt_passes(deployment: Deployment, workload: Workload) -> dict[Pass, int]:
    """Returns the passes of each kind of chunk in a prompt, with the count of such chunks."""
    size = workload.batched_tokens
    full, rest = divmod(workload.prompt_tokens, size)
    middle = middle_chunk(workload.prompt_tokens, size)
    return {
        run: count
        for length, position, count in ((size, middle, full), (rest, full * size, 1))
        if length and count
        for run in prefill_passes(deployment.layout, workload, length, position)
    }


def _count_launches(deployment: Deployment, workload: Workload) -> Launches:
    def count(passes: list[Pass]) -> int:
        return sum(x.launches for x in pass_costs(deployment, passes, workload.overlap).values())

    prompt = list(_prompt_passes(deployment, workload))
    first_chunk = [run for run in prompt if run.batch == prompt[0].batch]
    return Launches(count(first_chunk), count(decode_passes(deployment.layout, workload)))


def _startup(deployment: Deployment, speed: Speed) -> Startup:
    uses = speed.decode_step.collectives
    count = sum(use.count for use in uses)
    assumed_us = sum(x.count * startup_us(x.kind, x.balanced_bytes, deployment.mode) for x in uses)

    def token_ms(each_us: float) -> float:
        change_ms = (count * each_us - assumed_us) / 1000
        return speed.time_per_token_ms + change_ms / speed.tokens_per_step

    least, most = published_startups_us()
    return Startup(
        count, assumed_us / max(1, count), (least, most), (token_ms(least), token_ms(most))
    )
