"""Plans the published end-to-end runs in data/serving.csv, to hold the planner to them.

Compiling their steps takes about a quarter of an hour, so what those cost is recorded in
data/serving_steps.json. The stacks, the collectives and the simulation are applied afresh.
"""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from ling_jax.modules.cache import PAGE_SIZE, CacheSize
from ling_jax.planner.inputs import Workload, find_deployment
from ling_jax.planner.load import engine_limits, summarise
from ling_jax.planner.samples import Samples, take_samples
from ling_jax.planner.simulation import simulate
from ling_jax.planner.stacks import Stack
from ling_jax.planner.step_times import StepTimes
from ling_jax.planner.traffic import Request, Traffic, uniform
from sharding import parse_layout

RUNS = Path(__file__).with_name("data") / "serving.csv"
RECORDED_STEPS = RUNS.with_name("serving_steps.json")
SAMPLES_BY_RUN = TypeAdapter(dict[str, Samples])

Metric = Literal["ttft_ms", "tpot_ms"]
METRICS: tuple[Metric, ...] = ("ttft_ms", "tpot_ms")


@dataclass(frozen=True)
class PublishedRun:
    """A closed loop of equal requests with no drafts, and the times that were measured of it."""

    id: str
    model: str
    weights: str
    chip: str
    layout: str
    stack: str
    prompt: int
    output: int
    concurrency: int
    ttft_ms: float | None
    tpot_ms: float | None
    software: str | None
    source: str

    @property
    def measured(self) -> dict[Metric, float]:
        return {metric: time for metric in METRICS if (time := getattr(self, metric))}

    @property
    def workload(self) -> Workload:
        context = self.prompt + self.output
        return Workload(context, self.concurrency, drafts=0, prompt=self.prompt)

    @property
    def traffic(self) -> Traffic:
        return uniform(Request(self.prompt, self.output), self.concurrency, request_rate=None)


def publisher(source: str) -> str:
    """Returns the owner and the name of the repository that a link points into."""
    return "/".join(source.split("/")[3:5])


def published_runs() -> list[PublishedRun]:
    with RUNS.open(encoding="utf-8", newline="") as file:
        rows = [{key: value or None for key, value in row.items()} for row in csv.DictReader(file)]
    return TypeAdapter(list[PublishedRun]).validate_python(rows)


def recorded_samples() -> dict[str, Samples]:
    return SAMPLES_BY_RUN.validate_json(RECORDED_STEPS.read_bytes())


def record_samples(samples: dict[str, Samples]) -> None:
    """Writes a line for each run, so that a change shows which runs it moves."""
    lines = (SAMPLES_BY_RUN.dump_json({id_: own}).decode()[1:-1] for id_, own in samples.items())
    RECORDED_STEPS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def fresh_samples(run: PublishedRun, configs: Path | None = None) -> Samples:
    """Compiles a run's steps. Its config is the Hub's, or like `qwen3-8b.json` in a folder."""
    name = run.model.partition("/")[2].lower()
    model = str(configs / f"{name}.json") if configs else run.model
    deployment = find_deployment(model, parse_layout(run.layout), run.chip, run.weights)
    return take_samples(deployment, run.workload, run.traffic)


def predict(run: PublishedRun, samples: Samples, stack: Stack) -> dict[Metric, float]:
    """Returns the planned figure for each that was measured. The run took place, so it fits."""
    topology = parse_layout(run.layout).topology
    times = StepTimes(samples, stack.constants, topology, stack.mode_on(topology))
    pages = run.concurrency * -(-run.workload.context // PAGE_SIZE)
    traffic = run.traffic
    engine = engine_limits(run.workload, traffic, replicas=1)
    served = simulate(traffic, times, CacheSize(run.concurrency, pages), engine)
    load = summarise(served, traffic, delay_s=stack.constants.request_us / 1e6)
    return {metric: getattr(load, metric).mean for metric in run.measured}
