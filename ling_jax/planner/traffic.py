"""Describes the requests that a deployment is to serve, and the limits that they are held to."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median_low

import numpy as np

from ling_jax.errors import LingError
from ling_jax.planner.inputs import Workload

ATTAINMENT = 0.9  # the share of requests that must be within the limits, by default
DEFAULT_OUTPUT = 1024
MAX_REQUESTS = 200_000
MAX_RATE = 1e6
MIN_RATE = 1e-6
POISSON_REQUESTS = 1000  # by default, or 20 for each sequence that may run if that is more
CLOSED_LOOP_REQUESTS = 256  # by default, in whole rounds of one for each client
MAX_ROUNDS = 4
COMMON_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class Request:
    """One request's lengths in tokens.

    Attributes:
        blocks: The opening of its prompt, as (id, tokens). Equal ids mean equal text.
    """

    prompt: int
    output: int
    arrival_s: float = 0.0
    blocks: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Traffic:
    """Requests that arrive at their own times, or that clients send in a closed loop.

    Attributes:
        clients: In a closed loop, each sends its next request as soon as its last is answered.
        request_rate: That of the Poisson process that gave the arrival times, if one did.
        is_endless: Its requests only stand for a steady stream, so more of them may be added.
    """

    requests: tuple[Request, ...]
    clients: int | None = None
    request_rate: float | None = None
    is_endless: bool = False

    @cached_property
    def prompts(self) -> list[int]:
        """The lengths of the prompts, in order of size."""
        return sorted(request.prompt for request in self.requests)

    @cached_property
    def context(self) -> int:
        """The most tokens that any request comes to."""
        return max(request.prompt + request.output for request in self.requests)

    @cached_property
    def mean_prompt(self) -> float:
        return fmean(self.prompts)

    @cached_property
    def mean_output(self) -> float:
        return fmean(request.output for request in self.requests)

    @cached_property
    def typical_prompt(self) -> int:
        return median_low(self.prompts)

    @cached_property
    def typical_context(self) -> int:
        """The mean length of a sequence, over all the tokens that are decoded."""
        lengths = [request.prompt + request.output / 2 for request in self.requests]
        return math.ceil(fmean(lengths, [request.output for request in self.requests]))

    @cached_property
    def shares_prefixes(self) -> bool:
        return any(request.blocks for request in self.requests)

    @cached_property
    def common_blocks(self) -> set[tuple[int, int]]:
        """The blocks that many prompts have, as a system prompt's are, and a chat's are not."""
        counts = Counter(block for request in self.requests for block in request.blocks)
        least = max(2, COMMON_SHARE * len(self.requests))
        return {block for block, count in counts.items() if count >= least}

    @cached_property
    def mean_reused(self) -> float:
        """The tokens of a prompt that an earlier one had too, as if no cache ever dropped any."""
        seen: set[int] = set()
        reused = 0
        for request in self.requests:
            reused += min(request.prompt, sum(n for block, n in request.blocks if block in seen))
            seen.update(block for block, _ in request.blocks)
        return reused / len(self.requests)

    @cached_property
    def offered_rate(self) -> float:
        """The requests that arrive each second, if they come at their own times."""
        span = self.requests[-1].arrival_s - self.requests[0].arrival_s
        return self.request_rate or len(self.requests) / max(span, 1e-3)

    def check_fits(self, model_context: int, context: int | None = None) -> None:
        """Refuses requests that are longer than the model, or a context that was given, allows."""
        found = f"The longest request has {self.context:,} tokens with its reply"
        if self.context > model_context:
            raise LingError(
                f"{found}, and the model takes {model_context:,}. Shorten it, or give "
                "--rope-scaling."
            )
        if context and self.context > context:
            raise LingError(
                f"{found}, and the context is {context:,}. Raise that, or leave it out."
            )

    def shared_among(self, copies: int) -> "Traffic":
        """Returns what one of several equal deployments gets, if they take requests in turn."""
        if self.clients:
            return self.with_clients(-(-self.clients // copies))
        if self.request_rate:  # a whole run of its own, and at random, which is the harder case
            return poisson(self.requests, self.request_rate / copies, self.is_endless)
        return replace(self, requests=self.requests[::copies])

    def with_clients(self, clients: int) -> "Traffic":
        """Returns a closed loop over the same requests, or as many of them as it needs."""
        count = clients * min(MAX_ROUNDS, -(-CLOSED_LOOP_REQUESTS // clients))
        stride = max(1, len(self.requests) // count) if not self.shares_prefixes else 1
        chosen = (self.requests[n * stride % len(self.requests)] for n in range(count))
        return Traffic(tuple(chosen), clients)

    def __str__(self) -> str:
        lengths = f"{self.mean_prompt:,.0f} tokens in and {self.mean_output:,.0f} out"
        if len({(request.prompt, request.output) for request in self.requests}) > 1:
            lengths += " on average"
        if self.clients:
            return f"{self.clients:,} client{'s' * (self.clients > 1)} in a closed loop, {lengths}"
        manner = "at random" if self.request_rate else "from a trace"
        return f"{self.offered_rate:,.3g} requests/s {manner}, {lengths}"


@dataclass(frozen=True)
class LatencyLimits:
    """A request is within the limits if its first token and its mean time per token both are."""

    token_ms: float = math.inf
    first_token_ms: float = math.inf

    def __post_init__(self) -> None:
        if not (self.token_ms > 0 and self.first_token_ms > 0):
            raise LingError("A latency limit must be above 0.")

    @property
    def are_set(self) -> bool:
        return self != LatencyLimits()


NO_LIMITS = LatencyLimits()


def default_request(context: int, prompt: int | None) -> Request:
    """Returns a request that fits the context. A prompt that fills it makes room for the reply."""
    if prompt and prompt < context:
        return Request(prompt, min(DEFAULT_OUTPUT, context - prompt))
    output = max(1, min(DEFAULT_OUTPUT, context // 2))
    return Request(max(1, context - output), output)


def default_traffic(workload: Workload) -> Traffic:
    request = default_request(workload.context, workload.prompt)
    return uniform(request, workload.concurrency, request_rate=None)


def uniform(
    request: Request, concurrency: int, request_rate: float | None, count: int | None = None
) -> Traffic:
    """Returns equal requests: in a closed loop of `concurrency` clients, or at a rate."""
    if request_rate is not None:
        requests = (request,) * (count or max(POISSON_REQUESTS, 20 * concurrency))
        return poisson(requests, request_rate, is_endless=count is None)
    if count:
        return Traffic((request,) * count, min(concurrency, count))
    return Traffic((request,)).with_clients(concurrency)


def poisson(
    requests: tuple[Request, ...], request_rate: float, is_endless: bool = False
) -> Traffic:
    """Gives requests random arrivals, which are the same in every run and keep to the mean rate."""
    if not MIN_RATE <= request_rate <= MAX_RATE:
        raise LingError(
            f"The request rate is {request_rate:g}. Give {MIN_RATE:g} to {MAX_RATE:,.0f} a second."
        )
    span = len(requests) / request_rate
    arrivals = np.sort(np.random.default_rng(0).uniform(0, span, len(requests))).tolist()
    timed = (replace(x, arrival_s=at) for x, at in zip(requests, arrivals, strict=True))
    return Traffic(tuple(timed), request_rate=request_rate, is_endless=is_endless)
