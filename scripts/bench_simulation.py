"""Checks the planner's simulation against a real server, on the cpu backend.

python scripts/bench_simulation.py

The simulation is given the times of the engine's steps, measured offline, in place of modelled
ones. It and the server then get the same Poisson arrivals, at rates up to saturation.
"""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import typer
from bench_serving import PLAIN_IDS
from serving_client import Timed, make_client, running_server, send_all

from ling_jax import LLM, SamplingParams
from ling_jax.engine.scheduler import Plan
from ling_jax.llm.internals import internals_of
from ling_jax.modules.cache import CacheSize
from ling_jax.planner.load import Load, summarise
from ling_jax.planner.simulation import simulate
from ling_jax.planner.step_times import StepTime
from ling_jax.planner.traffic import Request, Traffic, uniform

SEQUENCES = 8
SHARES_OF_CAPACITY = (0.4, 0.7, 1.0)
_random = np.random.default_rng(0)


@dataclass(frozen=True)
class MeasuredSteps:
    """The mean seconds of a decode pass by its rows, and of a prefill pass by its tokens."""

    decode: dict[int, float]
    prefill: dict[int, float]

    def step(self, plans: list[Plan], growth: float = 0) -> StepTime:
        [plan] = plans
        tokens = sum(work.length for work in plan.prefill)
        decode = self.decode[len(plan.decode)] if plan.decode else 0.0
        sizes = sorted(self.prefill)
        prefill = np.interp(tokens, sizes, [self.prefill[n] for n in sizes]) if tokens else 0.0
        return StepTime(decode + float(prefill), busy_share=1)


def random_prompts(count: int, request: Request) -> list[list[int]]:
    return _random.integers(PLAIN_IDS, size=(count, request.prompt)).tolist()


def time_steps(llm: LLM, request: Request) -> list[tuple[int, int, float]]:
    """Runs a batch of each size. Returns each step's decoded rows, prompt tokens and seconds."""
    engine, builder = internals_of(llm)
    params = SamplingParams(temperature=0, max_tokens=request.output, ignore_eos=True)
    steps = []
    for count in range(1, SEQUENCES + 1):
        prompts = random_prompts(count, request)
        batch = [builder.build(prompt, params)[0].generation for prompt in prompts]
        for sequence in batch:
            engine.submit(sequence)
        while running := [x for x in batch if not x.finish_reason]:
            rows = sum(x.is_decoding for x in running)
            computed = sum(x.computed for x in running)
            started = time.perf_counter()
            engine.step()
            seconds = time.perf_counter() - started
            steps.append((rows, sum(x.computed for x in running) - computed - rows, seconds))
    return steps


def tabulate(steps: list[tuple[int, int, float]]) -> MeasuredSteps:
    """Steps that both decode and prefill are left out."""
    decode, prefill = defaultdict(list), defaultdict(list)
    for rows, tokens, seconds in steps:
        if not tokens:
            decode[rows].append(seconds)
        elif not rows:
            prefill[tokens].append(seconds)
    return MeasuredSteps(*({n: fmean(x) for n, x in own.items()} for own in (decode, prefill)))


def predict(llm: LLM, traffic: Traffic, clock: MeasuredSteps) -> Load:
    engine = internals_of(llm).engine
    [scheduler] = engine.schedulers
    size = CacheSize(scheduler.slots.size, scheduler.pages.size)
    return summarise(simulate(traffic, clock, size, engine.limits), traffic)


async def measure(url: str, traffic: Traffic) -> tuple[float, float]:
    """Returns the server's mean milliseconds per token, and its output tokens a second."""
    first = traffic.requests[0]
    count = len(traffic.requests)
    delays = [request.arrival_s - first.arrival_s for request in traffic.requests]
    async with make_client(url) as client:
        started = time.perf_counter()
        sent = random_prompts(count, first), first.output, delays, count
        results = await send_all(client, *sent, temperature=0)
        seconds = time.perf_counter() - started
    spans = [x.last_token - x.first_token for x in results if isinstance(x, Timed)]
    assert len(spans) == count, results
    return 1000 * fmean(spans) / (first.output - 1), count * first.output / seconds


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: int = 128,
    output: int = 48,
    requests: int = 60,
) -> None:
    """The steps are timed before and after each run, since the machine's speed drifts."""
    request = Request(prompt, output)
    llm = LLM(model, "cpu", max_num_seqs=SEQUENCES)
    internals_of(llm).engine.warm_up()
    options = "--backend", "cpu", "--max-num-seqs", SEQUENCES, "--no-enable-prefix-caching"
    with running_server(model, *options, "--warm-up") as server:
        before = time_steps(llm, request)
        busiest = predict(llm, uniform(request, SEQUENCES, None), tabulate(before))
        print(
            "| Load | Requests/s | ms a token | Simulated | Error | Tokens/s | Simulated | Error |"
        )
        print("|---" * 8 + "|")
        for share in SHARES_OF_CAPACITY:
            traffic = uniform(request, SEQUENCES, share * busiest.requests_per_s, requests)
            measured = asyncio.run(measure(server.url, traffic))
            after = time_steps(llm, request)
            load = predict(llm, traffic, tabulate(before + after))
            before = after
            pairs = zip(measured, (load.tpot_ms.mean, load.output_tokens_per_s), strict=True)
            cells = (f"{x:.1f} | {planned:.1f} | {planned / x - 1:+.1%}" for x, planned in pairs)
            print(f"| {share:.0%} | {traffic.offered_rate:.2f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
