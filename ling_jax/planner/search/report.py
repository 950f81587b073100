"""Shows what a search found: as text, as plain data for JSON, and as a picture."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ascend_xla_backend.plotting import new_figure, plain_label
from ling_jax.planner.commands import Commands, launch_commands
from ling_jax.planner.notes import expected_error
from ling_jax.planner.report import bulleted, command_lines, table, traffic_data
from ling_jax.planner.search.candidates import Candidate
from ling_jax.planner.search.frontier import Point
from ling_jax.planner.search.search import Findings, describe
from ling_jax.planner.search.sizing import Pool, Sizing
from ling_jax.planner.stacks import Stack

JSON_FORMAT = 1
_APART_IS_PLANNED = "Separate pools are planned only: ling-jax cannot run them."


def findings_data(findings: Findings, stack: Stack) -> dict[str, Any]:
    """Returns the object that `search --json` prints."""
    limits = asdict(findings.goal.limits)
    return {
        "format": JSON_FORMAT,
        "stack": stack.name,
        "traffic": traffic_data(findings.goal.traffic),
        "limits": {name: None if math.isinf(ms) else ms for name, ms in limits.items()},
        "attainment": findings.goal.attainment,
        "answer": _sizing_data(findings, findings.answer),
        "runner_up": _sizing_data(findings, findings.runner_up),
        "separate_pools": _sizing_data(findings, findings.apart),
        "frontier": [_point_data(point) for point in findings.frontier],
        "rejected": [
            {"layout": str(x.layout), "weights": x.weights, "reason": x.reason}
            for x in findings.rejections
        ],
        "notes": _notes(findings, stack),
    }


def format_findings(findings: Findings, stack: Stack, title: str) -> str:
    """Returns the text that `search` prints. The answer comes last, where a terminal leaves it."""
    sections = (
        [title],
        _rejections(findings),
        _frontier(findings),
        bulleted(_notes(findings, stack)),
        _answer(findings),
    )
    return "\n\n".join(filter(None, map("\n".join, sections)))


def plot_frontier(findings: Findings, title: str, path: Path) -> None:
    """Draws the frontier over the steady states of all the candidates."""

    def place(points: list[Point]) -> tuple[list[float], list[float]]:
        return [x.tokens_per_s_per_user for x in points], [x.tokens_per_s_per_card for x in points]

    with new_figure(path, (10, 5)) as figure:
        axes = figure.subplots()
        axes.scatter(*place(findings.points), s=5, color="0.82", label="all, in a steady state")
        axes.plot(*place(findings.frontier), color="0.3", linewidth=1)
        for instance in dict.fromkeys(point.instance for point in findings.frontier):
            own = [point for point in findings.frontier if point.instance is instance]
            name = describe(instance.candidate) + ("" if instance.is_timed else " (estimated)")
            marker = "o" if instance.is_timed else "x"
            axes.scatter(*place(own), marker=marker, label=plain_label(name), zorder=3)
        if math.isfinite(limit_ms := findings.goal.limits.token_ms):
            axes.axvline(
                1000 / limit_ms, color="black", linestyle="--", linewidth=0.8, label="limit"
            )
        axes.set(xlabel="modelled tokens/s for each user", xlim=(0, None))
        axes.set(ylabel="modelled output tokens/s for each card", ylim=(0, None))
        axes.set(title=plain_label(title))
        axes.legend(loc="upper right", fontsize=7)


def _candidate_data(candidate: Candidate) -> dict[str, object]:
    return {
        "layout": str(candidate.layout),
        "weights": candidate.deployment.weights,
        "batched_tokens": candidate.workload.batched_tokens,
        "drafts": candidate.workload.drafts,
    }


def _point_data(point: Point) -> dict[str, object]:
    return _candidate_data(point.instance.candidate) | {
        "is_timed": point.instance.is_timed,
        "clients": point.clients,
        "ttft_ms": point.first_token_ms,
        "tpot_ms": point.token_ms,
        "tokens_per_s_per_user": point.tokens_per_s_per_user,
        "tokens_per_s_per_card": point.tokens_per_s_per_card,
    }


def _sizing_data(findings: Findings, sizing: Sizing | None) -> dict[str, object] | None:
    if not sizing:
        return None
    pools = [
        _candidate_data(pool.instance.candidate)
        | {"role": pool.role, "copies": pool.copies, "commands": asdict(_commands(findings, pool))}
        for pool in sizing.pools
    ]
    return {
        "cards": sizing.cards,
        "devices": sizing.devices,
        "pools": pools,
        "transfer_ms": sizing.transfer_ms,
        "simulated": sizing.result and sizing.result._asdict(),
    }


def _commands(findings: Findings, pool: Pool) -> Commands:
    traffic = findings.goal.traffic
    candidate = pool.instance.candidate
    workload = candidate.serving(pool.instance.sequences_for(traffic.shared_among(pool.copies)))
    cache_bytes = pool.instance.memory.cache_room
    return launch_commands(candidate.deployment, workload, traffic.shares_prefixes, cache_bytes)


def _rejections(findings: Findings) -> Iterator[str]:
    rows = [["Rejected layout", "weights", "why"]]
    rows += ([f"  {x.layout}", x.weights, x.reason] for x in findings.rejections)
    return table(rows, "<<<") if findings.rejections else iter(())


def _frontier(findings: Findings) -> Iterator[str]:
    rows = [["Frontier", "weights", "batched", "drafts", "clients", "first ms", "ms/token"]]
    rows[0] += ["tokens/s/user", "tokens/s/card", "steps"]
    for point in findings.frontier:
        layout, *settings = map(str, _candidate_data(point.instance.candidate).values())
        speeds = point.tokens_per_s_per_user, point.tokens_per_s_per_card
        figures = (f"{x:,.1f}" for x in (point.first_token_ms, point.token_ms, *speeds))
        basis = "timed" if point.instance.is_timed else "estimated"
        rows.append([f"  {layout}", *settings, f"{point.clients:,}", *figures, basis])
    return table(rows, "<<>>>>>>><") if findings.frontier else iter(())


def _notes(findings: Findings, stack: Stack) -> list[str]:
    notes = [
        f"Every time is modelled. Of {findings.candidates:,} candidates that fit, the search "
        f"timed {findings.timed} from Executables. The others' steps are roofline estimates, "
        "corrected by those. Raise --finalists to time more: what has been timed is kept.",
        expected_error(stack),
    ]
    if (apart := findings.apart) and apart is not findings.answer:
        verdict = "fail on" if apart.result and not apart.result.passes else "need"
        basis = "would" if apart.result else "are estimated to"
        notes.append(f"Separate pools {basis} {verdict} {_summary(apart)} {_APART_IS_PLANNED}")
    return notes


def _summary(sizing: Sizing) -> str:
    topology = sizing.pools[0].instance.candidate.layout.topology
    roles = {"prefill": " to prefill", "decode": " to decode"}
    pools = "; and ".join(
        f"{x.copies} x {describe(x.instance.candidate)}{roles.get(x.role, '')}"
        for x in sizing.pools
    )
    summary = f"{topology.describe(sizing.devices)}: {pools}."
    if sizing.transfer_ms:
        summary += f" A request's pages and state take {sizing.transfer_ms:,.1f} ms to send."
    return summary


def _answer(findings: Findings) -> Iterator[str]:
    answer = findings.answer
    sentences = [
        f"The fewest: {_summary(answer)}" if answer else "Nothing on offer was seen to pass."
    ]
    if answer and (result := answer.result):
        sentences.append(
            f"It serves {result.output_tokens_per_s:,.0f} output tokens/s. At the 90th percentile, "
            f"the first token takes {result.first_token_ms:,.0f} ms and each later one "
            f"{result.token_ms:,.1f} ms. {result.within_limits:.0%} of requests are within the "
            "limits."
        )
    if other := findings.runner_up:
        advice = "Raise --finalists to time it." if other.is_on_offer else "Offer more machines."
        sentences.append(f"The best estimate is {_summary(other)} {advice}")
    elif not answer:
        sentences.append("Loosen the limits, or offer more machines or other weight formats.")
    if answer and len(answer.pools) > 1:
        sentences.append(_APART_IS_PLANNED)
    yield from textwrap.wrap(" ".join(sentences), 100)
    for pool in answer.pools if answer else ():
        yield ""
        yield f"Start {pool.copies} of these, to {pool.role}:"
        yield from command_lines(_commands(findings, pool))
