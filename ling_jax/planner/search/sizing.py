"""Counts the copies that some traffic needs: of one instance, or in prefill and decode pools."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ling_jax.planner.load import Load
from ling_jax.planner.memory import persistent_memory
from ling_jax.planner.search.instance import Instance
from ling_jax.planner.traffic import POISSON_REQUESTS, LatencyLimits, Traffic, poisson
from sharding.cost import Collective, collective_us

UTILISATION = 0.85  # the most that random arrivals are expected to leave room for
_P90_WAITS = 2.3  # the 90th percentile of the wait in a queue, in mean waits


class Pool(NamedTuple):
    role: Literal["prefill and decode", "prefill", "decode"]
    instance: Instance
    copies: int


class Result(NamedTuple):
    """What a simulation found for the whole of a sizing. Times are 90th percentiles."""

    first_token_ms: float
    token_ms: float
    output_tokens_per_s: float
    within_limits: float
    is_overloaded: bool
    passes: bool


@dataclass(frozen=True)
class Sizing:
    """The pools that would serve the traffic. Until it is simulated, their counts are estimates.

    Attributes:
        token_ms: The steady time per token, which decides among sizings of equal cards.
        transfer_ms: The time to send one request's pages and state to the decode pool.
    """

    pools: tuple[Pool, ...]
    token_ms: float
    transfer_ms: float = 0.0
    result: Result | None = None

    @property
    def devices(self) -> int:
        return sum(x.copies * x.instance.candidate.layout.devices for x in self.pools)

    @property
    def cards(self) -> int:
        return self.pools[0].instance.candidate.layout.topology.cards(self.devices)

    @property
    def is_on_offer(self) -> bool:
        return self.devices <= self.pools[0].instance.candidate.layout.topology.devices

    @property
    def merit(self) -> tuple[bool, int, int, float]:
        """Lower is better. Separate pools must save a card to be worth their trouble."""
        return not self.is_on_offer, self.cards, len(self.pools), self.token_ms


@dataclass(frozen=True)
class Goal:
    """The traffic, and the share of its requests that must be within the limits."""

    traffic: Traffic
    limits: LatencyLimits
    attainment: float

    def together(self, instance: Instance) -> Sizing | None:
        """Estimates the copies of an instance that both prefills and decodes."""
        pool = self._pool(instance, prefills=True)
        return pool and Sizing((pool,), self._token_ms(pool))

    def apart(self, instances: Iterable[Instance]) -> Sizing | None:
        """Estimates the best two pools among instances of one topology, format and drafts."""
        instances = list(instances)
        decoders = filter(None, (self._pool(x, prefills=False) for x in instances))
        decode = min(decoders, key=lambda x: (_devices(x), self._token_ms(x)), default=None)
        if not decode or self.traffic.mean_output == 1:
            return None
        options = filter(None, (self._with_prefill(decode, x) for x in instances))
        return min(options, key=lambda x: (x.devices, x.pools[0].instance.prefill_ms), default=None)

    def confirm(self, sizing: Sizing) -> Sizing:
        """Simulates a sizing, and moves its counts to the fewest that pass.

        If none on offer does, it returns the largest that it tried.
        """
        if len(sizing.pools) == 1:
            [pool] = sizing.pools
            most = pool.instance.candidate.most_copies
            pool, load = self._fewest(pool, most, self.traffic, self.limits)
            result = self._result(load, load, 0.0, pool.copies, load.within_limits)
            return Sizing((pool,), load.tpot_ms.mean, result=result)
        return self._confirm_apart(sizing)

    def _confirm_apart(self, sizing: Sizing) -> Sizing:
        """The decode pool sets the rate of requests, and these reach the prefill pool at random."""
        prefill, decode = sizing.pools
        offer = decode.instance.candidate.layout.topology.devices
        most = (offer - prefill.instance.candidate.layout.devices) // _devices(decode, 1)
        token_limit = replace(self.limits, first_token_ms=math.inf)
        decode, decoded = self._fewest(decode, most, self.traffic, token_limit)

        delay_ms = sizing.transfer_ms + decoded.ttft_ms.mean
        first_limit = LatencyLimits(first_token_ms=max(1e-3, self.limits.first_token_ms - delay_ms))
        prompts = replace(
            self.traffic, requests=tuple(replace(x, output=1) for x in self.traffic.requests)
        )
        if self.traffic.clients:
            repeats = -(-POISSON_REQUESTS // len(prompts.requests))
            prompts = poisson(prompts.requests * repeats, decode.copies * decoded.requests_per_s)
        most = (offer - _devices(decode)) // _devices(prefill, 1)
        prefill, prefilled = self._fewest(prefill, most, prompts, first_limit)

        within = max(0.0, prefilled.within_limits + decoded.within_limits - 1)
        result = self._result(prefilled, decoded, delay_ms, decode.copies, within)
        if self.traffic.clients:  # whose time in the prefill pool is lost to decoding
            decoding_ms = decoded.latency_ms.mean
            share = decoding_ms / (decoding_ms + prefilled.ttft_ms.mean + sizing.transfer_ms)
            result = result._replace(output_tokens_per_s=share * result.output_tokens_per_s)
        return Sizing((prefill, decode), decoded.tpot_ms.mean, sizing.transfer_ms, result)

    def _result(
        self, prefilled: Load, decoded: Load, delay_ms: float, copies: int, within: float
    ) -> Result:
        is_overloaded = prefilled.is_overloaded or decoded.is_overloaded
        clients = self.traffic.clients
        # The copy that was simulated has the most clients, where they do not divide evenly.
        busy_copies = clients / math.ceil(clients / copies) if clients else copies
        return Result(
            first_token_ms=prefilled.ttft_ms.p90 + delay_ms,
            token_ms=decoded.tpot_ms.p90,
            output_tokens_per_s=busy_copies * decoded.output_tokens_per_s,
            within_limits=within,
            is_overloaded=is_overloaded,
            passes=within >= self.attainment and not is_overloaded,
        )

    def _fewest(
        self, pool: Pool, most: int, traffic: Traffic, limits: LatencyLimits
    ) -> tuple[Pool, Load]:
        loads: dict[int, Load] = {}

        def passes(copies: int) -> bool:
            share = traffic.shared_among(copies)
            loads[copies] = pool.instance.simulate(share, limits, pool.role != "decode")
            if (share.clients or 0) > pool.instance.most_clients:  # some would always be queuing
                loads[copies] = replace(loads[copies], is_overloaded=True)
            return loads[copies].passes(self.attainment)

        copies = _least_passing(passes, pool.copies, max(1, most))
        return pool._replace(copies=copies), loads[copies]

    def _pool(self, instance: Instance, prefills: bool) -> Pool | None:
        if not (busiest := instance.busiest(self.limits, prefills)):
            return None
        if self.traffic.clients:
            copies = self.traffic.clients / busiest.clients
        else:
            copies = self.traffic.offered_rate / (UTILISATION * busiest.requests_per_s)
        return Pool("prefill and decode" if prefills else "decode", instance, math.ceil(copies))

    def _token_ms(self, pool: Pool) -> float:
        prefills = pool.role != "decode"
        if self.traffic.clients:
            clients = math.ceil(self.traffic.clients / pool.copies)
        else:
            clients = pool.instance.clients_at(self.traffic.offered_rate / pool.copies, prefills)
        return pool.instance.steady(clients, prefills).token_ms

    def _with_prefill(self, decode: Pool, instance: Instance) -> Sizing | None:
        """Sizes the prefill pool as queues of random arrivals and even service, or M/D/1."""
        transfer_ms = self._transfer_ms(instance, decode.instance)
        service_ms = instance.prefill_ms
        slack = (self.limits.first_token_ms - transfer_ms) / service_ms - 1
        if slack <= 0 or not instance.most_clients:
            return None
        utilisation = min(UTILISATION, 1 - _P90_WAITS / (_P90_WAITS + 2 * slack))
        token_ms = self._token_ms(decode)
        rate = self.traffic.offered_rate
        if self.traffic.clients:
            rate = 1000 * self.traffic.clients / (service_ms + self.traffic.mean_output * token_ms)
        replicas = rate * service_ms / 1000 / utilisation
        prefill = Pool("prefill", instance, math.ceil(replicas / instance.candidate.layout.dp))
        return Sizing((prefill, decode), token_ms, transfer_ms)

    def _transfer_ms(self, *ends: Instance) -> float:
        """Each rank's pages and state cross the offer's longest path, on that rank's own link."""
        sizes = []
        for instance in ends:
            workload = replace(
                instance.candidate.workload, context=math.ceil(self.traffic.mean_prompt)
            )
            one = persistent_memory(instance.candidate.deployment, workload, sequences=1)
            sizes.append(one.total - one.weights - one.mtp_weights - one.rollback)
        deployment = ends[0].candidate.deployment
        topology = deployment.layout.topology
        transfer = Collective("permute", ((0, topology.devices - 1),), max(sizes))
        return collective_us(transfer, topology, deployment.mode) / 1000


def _devices(pool: Pool, copies: int | None = None) -> int:
    return (copies or pool.copies) * pool.instance.candidate.layout.devices


def _least_passing(passes: Callable[[int], bool], guess: int, most: int) -> int:
    """Returns the least count that passes, or else `most`, in strides that double from a guess."""
    failing = 0
    passing = most + 1
    count = min(guess, most)
    stride = 1
    while passing - failing > 1:
        if passes(count):
            passing = count
            count = max(count - stride, (failing + passing) // 2)
        else:
            failing = count
            count = min(count + stride, (failing + passing) // 2)
        stride *= 2
    return min(passing, most)
