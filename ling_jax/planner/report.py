"""Formats a plan as text, and as plain data for JSON."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple
from typing import Any

from ling_jax.planner.commands import Commands
from ling_jax.planner.plan import Plan
from ling_jax.planner.servers import Servers
from ling_jax.planner.timing import Timing
from ling_jax.planner.traffic import Traffic

JSON_FORMAT = 1
_ROLLBACKS = {
    "states": "estimated; this stack keeps a state and a history for each draft",
    "replay": "exact; the engine's replay buffer",
}
_LOWER_CASE_PARTS = (
    "glue",
    "communication",
    "embedding",
    "head",
    "attention",
    "lightning",
    "pipeline",
    "other",
)


def plan_data(plan: Plan) -> dict[str, Any]:
    """Returns the object that `plan --json` prints."""
    deployment = plan.deployment
    layout = deployment.layout
    return {
        "format": JSON_FORMAT,
        "model": deployment.model,
        "weights": deployment.weights,
        "chip": deployment.chip.name,
        "layout": {
            "name": str(layout),
            "devices": layout.devices,
            "cards": layout.topology.cards(layout.devices),
            **asdict(layout),
            "rules": dict(layout.rules),
        },
        "workload": asdict(plan.workload) | {"prompt": plan.workload.prompt_tokens},
        "memory": asdict(plan.memory),
        "servers": _servers_data(plan.servers),
        "modelled": asdict(plan.speed),
        "launches": asdict(plan.launches),
        "stack": {"name": deployment.stack.name, **deployment.stack.constants.model_dump()},
        "collectives": {"mode": asdict(deployment.mode), "startup": asdict(plan.startup)},
        "traffic": traffic_data(plan.traffic),
        "load": asdict(plan.load),
        "commands": asdict(plan.commands),
        "notes": plan.notes,
    }


def format_plan(plan: Plan) -> str:
    """Returns the text that `plan` prints."""
    sections = _heading, _memory, _servers, _load, _times, _collectives, _commands, _notes
    return "\n\n".join("\n".join(section(plan)) for section in sections)


def traffic_data(traffic: Traffic) -> dict[str, object]:
    return {
        "requests": len(traffic.requests),
        "clients": traffic.clients,
        "request_rate": None if traffic.clients else traffic.offered_rate,
        "prompt": traffic.mean_prompt,
        "output": traffic.mean_output,
    }


def command_lines(commands: Commands) -> Iterator[str]:
    named = (
        ("With ling-jax", commands.ling_jax),
        ("To serve with ling-jax", commands.ling_jax_serve),
        ("With vllm-ascend", commands.vllm_ascend),
    )
    for name, command in named:
        yield from textwrap.wrap(f"{name}. {command.status}", 100)
        yield f"  {command.line}"
    if commands.for_agents:
        yield "For agents, add to either server:"
        yield f"  {commands.for_agents}"


def bulleted(notes: Sequence[str]) -> Iterator[str]:
    for note in notes:
        yield from textwrap.wrap(note, 100, initial_indent="- ", subsequent_indent="  ")


def format_bytes(count: float) -> str:
    """Returns a size in the largest binary unit that it reaches, up to GiB."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:,.2f} {unit}"
    return f"{count:.0f} B"


def table(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    """Yields the lines of a table. `alignments` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{x:{side}{n}}" for x, side, n in zip(row, alignments, widths, strict=True))
        yield "  ".join(cells).rstrip()


def _servers_data(servers: Servers) -> dict[str, object]:
    fewest = servers.fewest
    return {
        "devices_in_each": servers.devices_in_each,
        "used": servers.used,
        "needed": fewest and fewest.servers,
        "layout": fewest and str(fewest.layout),
        "batched_tokens": fewest and fewest.batched_tokens,
    }


def _part_name(part: str) -> str:
    """Returns a part's heading. Most scopes of a layer are abbreviations."""
    if part in _LOWER_CASE_PARTS:
        return part
    return "MoE" if part == "moe" else part.upper()


def _heading(plan: Plan) -> Iterator[str]:
    deployment = plan.deployment
    layout = deployment.layout
    workload = plan.workload
    exchange = f", {layout.exchange.replace('_', '-')} exchange" if layout.ep > 1 else ""
    stages = f"pp {layout.pp}, " if layout.pp > 1 else ""
    long = "".join(f", {x} {getattr(layout, x)}" for x in ("sp", "cp") if getattr(layout, x) > 1)
    yield (
        f"{deployment.model} in {deployment.weights} on {layout.devices} x {deployment.chip.name}, "
        f"topology {layout.topology.name}: {layout.topology.describe(layout.devices)}"
    )
    yield (
        f"Layout: {stages}dp {layout.dp}{long}, tp {layout.tp}, ep {layout.ep}{exchange}, "
        f"{layout.all_reduce} all-reduce"
    )
    yield (
        f"Workload: concurrency {workload.concurrency:,}, context {workload.context:,}, "
        f"batched tokens {workload.batched_tokens:,}, drafts {workload.drafts}"
    )
    yield f"Stack: {deployment.stack.name}"


def _memory(plan: Plan) -> Iterator[str]:
    workload = plan.workload
    fit = plan.memory
    held = fit.rank_bytes
    state = fit.kda_state_bytes_per_sequence
    history = fit.convolution_bytes_per_sequence
    latent = fit.latent_bytes_per_token
    with_mtp = fit.latent_bytes_per_token_with_mtp
    cp = plan.deployment.layout.cp
    where = f"spread over {cp} ranks" if cp > 1 else "on each rank"
    rows = [
        ("Weights", held.weights, "exact"),
        ("Recurrent state", held.kda_state, f"exact; {format_bytes(state)} a sequence"),
        ("Convolution history", held.convolution_history, f"exact; {format_bytes(history)} each"),
        ("Attention cache", held.latent_cache, f"exact; {latent:,} B a token, {where}"),
        ("Index keys", held.index_cache, "exact"),
    ]
    rows = [(name, size, basis) for name, size, basis in rows if size]
    if workload.drafts:
        weights = format_bytes(held.weights + held.mtp_weights)
        rows += [
            ("MTP weights", held.mtp_weights, f"exact; {weights} of weights in all"),
            ("MTP attention cache", held.mtp_latent_cache, f"exact; {with_mtp:,} B a token in all"),
            ("MTP rollback", held.rollback, _ROLLBACKS[plan.deployment.stack.constants.rollback]),
        ]
    share = f"{workload.memory_share:g} of {plan.deployment.chip.hbm_gib} GiB"
    rows += [
        ("Activations", held.activations, "exact; the buffer plan of the largest step"),
        ("Kernel workspace", held.kernel_workspace, "exact; the largest Program's"),
        ("Total", fit.total_bytes, ""),
        ("Budget", fit.budget_bytes, share),
    ]
    yield "Memory of each rank" + (
        ", in the fullest stage" if plan.deployment.layout.pp > 1 else ""
    )
    yield from table([(f"  {name}", format_bytes(x), basis) for name, x, basis in rows], "<><")
    verdict = "It fits" if fit.fits else "It does not fit"
    if fit.max_concurrency:
        yield f"{verdict}. The largest concurrency that does is {fit.max_concurrency:,}."
    else:
        yield f"{verdict}, even with one sequence."


def _servers(plan: Plan) -> Iterator[str]:
    servers = plan.servers
    fewest = servers.fewest
    own = plan.deployment.layout

    def counted(count: int) -> str:
        return f"{count} server{'s' * (count > 1)} of {servers.devices_in_each} devices"

    if not fewest:
        yield (
            f"No layout was found that fits on up to {own.topology.most_devices:,} devices. Lower "
            "the context or the concurrency, or quantise the weights."
        )
    elif plan.memory.fits and fewest.servers == servers.used:
        yield f"It needs {counted(fewest.servers)}."
    else:
        topology = fewest.layout.topology.name
        degrees = str(fewest.layout).replace(f",topology={topology}", "")
        words = "--topology", topology, "--layout", degrees
        yield (
            f"It needs {counted(fewest.servers)}, at an estimated "
            f"{format_bytes(fewest.rank_bytes)} on each rank. To plan that, give:"
        )
        yield f"  {shlex.join(words)} --batched-tokens {fewest.batched_tokens}"


def _load(plan: Plan) -> Iterator[str]:
    load = plan.load
    proviso = "" if plan.memory.max_concurrency else ", if it fitted"
    yield f"Under load{proviso}: {plan.traffic}"
    times = {
        "First token": load.ttft_ms,
        "Time per token": load.tpot_ms,
        "Whole reply": load.latency_ms,
    }
    rows = [["  Modelled, in ms", "mean", "p50", "p90", "p99"]]
    for name, summary in times.items():
        if summary.mean:
            rows.append([f"  {name}", *(f"{time:,.1f}" for time in astuple(summary))])
    yield from table(rows, "<>>>>")
    sentences = [
        f"It serves {load.output_tokens_per_s:,.0f} output tokens/s, or {load.requests_per_s:,.3g} "
        f"requests/s, with {load.concurrency:,.1f} in hand on average."
    ]
    if plan.limits.are_set:
        sentences.append(f"{load.within_limits:.0%} of the requests are within the limits.")
    if load.is_overloaded:
        sentences.append(
            "It is overloaded: the queue grows for as long as requests come, and so does the wait. "
            "Lower the rate, or raise --concurrency."
        )
    if load.preemptions:
        sentences.append(f"Pages ran out, and {load.preemptions:,} times a sequence was preempted.")
    if plan.traffic.shares_prefixes:
        sentences.append(f"The prefix cache supplies {load.cached_share:.0%} of the prompts.")
    if plan.deployment.layout.pp > 1:
        sentences.append(f"Bubbles take {load.bubble_share:.0%} of the pipeline's time.")
    yield from textwrap.wrap(" ".join(sentences), 100)


def _times(plan: Plan) -> Iterator[str]:
    speed = plan.speed
    workload = plan.workload
    parts = [
        name for name, time in speed.decode_step.parts_ms.items() if time or name == "communication"
    ]

    def row(name: str, timing: Timing, divisor: float = 1) -> list[str]:
        times = timing.total_ms, *(timing.parts_ms[part] for part in parts), timing.hidden_ms
        return [f"  {name}", *(f"{x / divisor:,.2f}" for x in times)]

    rows = [
        ["Idle and with no host, modelled, in ms", "total", *map(_part_name, parts), "overlapped"],
        row(f"First token, after {workload.prompt_tokens:,}", speed.prefill),
        row("Time per token", speed.decode_step, speed.tokens_per_step),
    ]
    if workload.drafts:
        rows.append(row(f"A step, of {speed.tokens_per_step:.2f} tokens", speed.decode_step))
    if not workload.overlap:
        rows = [cells[:-1] for cells in rows]
    yield from table(rows, "<" + ">" * (len(rows[0]) - 1))
    proviso = "" if plan.memory.fits else ", if it fitted"
    yield (
        f"Either alone gives {speed.decode_tokens_per_s:,.0f} tokens/s decoding, and "
        f"{speed.prefill_tokens_per_s:,.0f} prefilling{proviso}."
    )
    yield (
        f"Launches on each rank: {plan.launches.prefill:,} in a prefill step, and "
        f"{plan.launches.decode:,} in a decode step."
    )


def _collectives(plan: Plan) -> Iterator[str]:
    rows = [["Collectives", "in", "ranks", "count", "padded", "balanced", "modelled us"]]
    for phase, timing in (("Prefill", plan.speed.prefill), ("Decode", plan.speed.decode_step)):
        rows += (
            [
                f"  {phase} {use.kind}",
                _part_name(use.place),
                f"{use.ranks:,}",
                f"{use.count:,}",
                format_bytes(use.padded_bytes),
                format_bytes(use.balanced_bytes),
                f"{use.time_us:,.1f}",
            ]
            for use in timing.collectives
        )
    if len(rows) == 1:
        yield "Collectives: none."
        return
    yield from table(rows, "<<>>>>>")
    startup = plan.startup
    yield from textwrap.wrap(
        f"Each of a decode step's {startup.collectives:,} is taken to start in "
        f"{startup.assumed_us:,.0f} us. Sources give {startup.published_us[0]:.0f} to "
        f"{startup.published_us[1]:.0f} us, for which the idle time per token would be "
        f"{startup.time_per_token_ms[0]:,.1f} to {startup.time_per_token_ms[1]:,.1f} ms. To settle "
        "it, measure your own machines and give --hccl-test.",
        100,
    )


def _commands(plan: Plan) -> Iterator[str]:
    return command_lines(plan.commands)


def _notes(plan: Plan) -> Iterator[str]:
    return bulleted(plan.notes)
