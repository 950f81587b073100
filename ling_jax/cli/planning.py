"""The options that `plan` and `search` share, and the stack and the traffic that they describe."""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from ling_jax.cli.display import write
from ling_jax.cli.options import ROPE_HELP, panel
from ling_jax.errors import LingError
from ling_jax.models.config import MAX_CONTEXT
from ling_jax.planner.inputs import MAX_CONCURRENCY
from ling_jax.planner.stacks import Stack, find_stack
from ling_jax.planner.traces import read_trace
from ling_jax.planner.traffic import (
    MAX_REQUESTS,
    Request,
    Traffic,
    default_request,
    poisson,
    uniform,
)
from ling_jax.sampling import whole_number_up_to
from sharding import Topology, find_topology
from sharding.hccl_test import mode_from_logs

deployment_option, workload_option, traffic_option, output_option = map(
    panel, ("Deployment", "Workload", "Traffic", "Output")
)
MODEL_HELP = "flash, tiny, a config.json, a checkpoint's folder or a hub id."
TOPOLOGY_HELP = "a2, a3, several servers as in a2x4, or a .toml file."

ChipOption = Annotated[
    str | None, deployment_option("A name or a .toml file. By default, the topology's.")
]
WeightsOption = Annotated[
    str | None, deployment_option("bfloat16, fp8, int4, fp4 or w8a8. By default, the config's.")
]
RopeOption = Annotated[str | None, deployment_option(ROPE_HELP)]
StackOption = Annotated[
    str, deployment_option("What serves it: ling-jax, vendor-graph, vendor-eager or a .toml file.")
]
HcclOption = Annotated[
    list[Path] | None, deployment_option("Repeatable: a log of hccl_test on your own machines.")
]
BatchedOption = Annotated[int, workload_option("The most tokens in one step of a replica.")]
AcceptanceOption = Annotated[float, workload_option("The assumed chance that a draft is accepted.")]
ShareOption = Annotated[float, workload_option("The share of a device's memory to use.")]
OverlapOption = Annotated[bool, workload_option("Run collectives beside independent work.")]
SkewOption = Annotated[
    float, workload_option("Zipf's exponent for the experts' popularity. 0 is even routing.")
]
ConcurrencyOption = Annotated[
    int, traffic_option("Clients in a closed loop; or else the most sequences that run together.")
]
RateOption = Annotated[float | None, traffic_option("Requests each second, arriving at random.")]
TraceOption = Annotated[Path | None, traffic_option("Requests in CSV or JSON Lines.")]
RequestsOption = Annotated[int | None, traffic_option("How many requests to simulate.")]
PrefixOption = Annotated[int, traffic_option("The opening tokens that all prompts share.")]
TokenLimitOption = Annotated[float, traffic_option("The limit on a request's time per token.")]
FirstTokenLimitOption = Annotated[float, traffic_option("The limit on the first token's time.")]
JsonOption = Annotated[bool, output_option("Print JSON.", "--json")]
PictureOption = Annotated[Path | None, output_option("A new .png, .svg or .pdf file to draw in.")]


@dataclass(frozen=True)
class TrafficOptions:
    """The options of these names."""

    prompt: int | None
    output: int | None
    concurrency: int
    request_rate: float | None
    trace: Path | None
    requests: int | None
    shared_prefix: int

    def traffic(self, context: int) -> Traffic:
        """Returns the traffic. Lengths that were not given follow from the context."""
        whole_number_up_to("concurrency", self.concurrency, MAX_CONCURRENCY)
        if self.requests is not None:
            whole_number_up_to("requests", self.requests, MAX_REQUESTS)
        if self.trace:
            return self._from_trace(self.trace)
        return uniform(self._request(context), self.concurrency, self.request_rate, self.requests)

    def _request(self, context: int) -> Request:
        for name, tokens in (("prompt", self.prompt), ("output", self.output)):
            if tokens is not None:
                whole_number_up_to(name, tokens, MAX_CONTEXT)
        request = default_request(context, self.prompt)
        if self.output:
            request = Request(self.prompt or max(1, context - self.output), self.output)
        whole_number_up_to("shared prefix", self.shared_prefix, request.prompt, ", the prompt", 0)
        return replace(request, blocks=((0, self.shared_prefix),) if self.shared_prefix else ())

    def _from_trace(self, path: Path) -> Traffic:
        if self.prompt or self.output or self.shared_prefix:
            raise LingError(
                "A trace gives each request's lengths. Leave out --prompt, --output and "
                "--shared-prefix."
            )
        trace = read_trace(path)
        requests = trace.requests[: self.requests]
        if self.request_rate is not None:
            return poisson(requests, self.request_rate)
        return Traffic(requests, None if trace.has_times else min(self.concurrency, len(requests)))


def read_stack(name: str, hccl_test: list[Path] | None, topology: Topology) -> Stack:
    stack = find_stack(name)
    known = {mode.name for each in (topology, find_topology("a3")) for mode in each.modes}
    if stack.constants.collectives not in known:
        raise LingError(
            f"`collectives` in {name} is {stack.constants.collectives!r:.40}. Choose one of "
            f"{', '.join(sorted(known))}."
        )
    if not hccl_test:
        return stack
    return replace(
        stack, measured_mode=mode_from_logs(hccl_test, topology, stack.mode_on(topology))
    )


def one_model(positional: str | None, option: str | None) -> str:
    if positional and option:
        raise LingError(f"The model is given twice, as {positional} and {option}. Leave one out.")
    return positional or option or "flash"


def show(result: object) -> None:
    """Prints text as it is, and anything else as JSON."""
    text = result if isinstance(result, str) else json.dumps(result, indent=1)
    write(f"{text}\n", sys.stdout)
