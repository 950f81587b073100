"""Times any step that a scheduler plans, by interpolating between samples, under a stack."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ling_jax.engine.micro_batches import micro_batches
from ling_jax.engine.scheduler import Plan
from ling_jax.planner.samples import Grid, Sample, Samples
from ling_jax.planner.stacks import Constants
from ling_jax.planner.stages import StageCost, through_pipeline
from sharding.cost import collective_us
from sharding.topology import Mode, Topology


class StepTime(NamedTuple):
    """A step's time, and the share of it in which the mean stage works."""

    seconds: float
    busy_share: float


class Surface:
    """The device's and the host's microseconds in each stage, for one kind of pass.

    The device's time is base(tokens) + tokens * attention(keys), and both are piecewise linear.
    Past the largest sample, the base is in proportion to the tokens.
    """

    def __init__(
        self, grid: Grid[Sample], device_us: "Priced", host_us: "Priced", floor: Sequence[Sample]
    ) -> None:
        by_keys = sorted(grid.by_keys, key=lambda sample: sample.keys)
        self._keys = [sample.keys for sample in by_keys]
        reference = device_us(grid.by_keys[0]) if by_keys else 0
        self._attention = [(device_us(x) - reference) / x.tokens for x in by_keys]
        samples = [*floor, *grid.by_tokens]
        self._tokens = [0, *(sample.tokens for sample in samples)]
        bases = [device_us(x) - x.tokens * self.attention_us(x.keys) for x in samples]
        self._bases = [0 * bases[0], *bases]
        self._host = [host_us(x) for x in grid.by_tokens]
        self._host_tokens = [sample.tokens for sample in grid.by_tokens]

    def attention_us(self, keys: float) -> np.ndarray | float:
        """What a token with so many keys takes, beyond one of the reference sample."""
        return _interpolate(self._keys, self._attention, keys) if len(self._keys) > 1 else 0.0

    def device_us(self, tokens: int, keys: float) -> np.ndarray:
        largest = self._tokens[-1]
        base = _interpolate(self._tokens, self._bases, min(tokens, largest))
        return np.maximum(0, base * max(1, tokens / largest) + tokens * self.attention_us(keys))

    def host_us(self, tokens: int) -> np.ndarray:
        """The launches change little with a pass's size, so the next larger sample's will do."""
        return self._host[min(bisect_left(self._host_tokens, tokens), len(self._host) - 1)]


class Priced(NamedTuple):
    """Turns a sample into each stage's microseconds: so much for each part of its cost."""

    kernel_factor: float
    launch_us: float
    collective_launch_us: float
    links: tuple[Topology, Mode] | None

    def __call__(self, sample: Sample) -> np.ndarray:
        return np.array([self._stage_us(stage) for stage in sample.stages])

    def _stage_us(self, stage: StageCost) -> float:
        time_us = self.kernel_factor * stage.kernels_us + self.launch_us * stage.launches
        time_us += self.collective_launch_us * sum(count for _, count in stage.collectives)
        if self.links:
            sent_us = sum(n * collective_us(x, *self.links) for x, n in stage.collectives)
            time_us += max(0, sent_us - stage.hidden_us)
        return time_us


class StepTimes:
    """The time of the steps of one deployment. Its replicas take their steps together."""

    def __init__(
        self, samples: Samples, stack: Constants, topology: Topology, mode: Mode, drafts: int = 0
    ) -> None:
        def surface(
            grid: Grid[Sample], factor: float, launch_us: float, floor: Sequence[Sample] = ()
        ) -> Surface:
            device = Priced(factor, 0, 0, (topology, mode))
            host = Priced(0, launch_us, stack.collective_launch_us if launch_us else 0, None)
            return Surface(grid, device, host, floor)

        self.stack = stack
        self.drafts = drafts
        self._stages = len(samples.prefill.by_tokens[0].stages)
        # The last few tokens of a prompt cost at least what one decoded token does.
        lone_token = samples.decode.by_tokens[:1] if samples.prefill.by_tokens[0].tokens > 1 else []
        self.prefill = surface(
            samples.prefill, stack.prefill_factor, stack.prefill_launch_us, lone_token
        )
        has_decode = bool(samples.decode.by_tokens)
        self.decode = (
            surface(samples.decode, stack.decode_factor, stack.decode_launch_us)
            if has_decode
            else None
        )

    def step(self, plans: Sequence[Plan], growth: float = 0) -> StepTime:
        """Times a step of every replica, as if each decoding sequence were `growth` longer."""
        if self._stages == 1 and self.stack.mixes_prefill:
            passes = [self._pass_us(plans, growth)]
        else:
            passes = [self._pass_us(together, growth) for together in self._passes(plans)]
        sequences = max(len(plan.decode) + len(plan.prefill) for plan in plans)
        host_us = self.stack.step_us + sequences * self.stack.sequence_us
        pipeline_us = through_pipeline(times.tolist() for times in passes)
        busy_us = sum(float(times.sum()) for times in passes) / self._stages
        return StepTime((host_us + pipeline_us) / 1e6, busy_us / pipeline_us if busy_us else 1)

    def _passes(self, plans: Sequence[Plan]) -> list[Sequence[Plan]]:
        """Returns the replicas' micro-batches side by side: those of decode, and then prefill's."""
        decode = (micro_batches(Plan(decode=x.decode), self._stages) for x in plans)
        prefill = (micro_batches(Plan(prefill=x.prefill), self._stages) for x in plans)
        return [*zip_longest(*decode, fillvalue=Plan()), *zip_longest(*prefill, fillvalue=Plan())]

    def _pass_us(self, plans: Sequence[Plan], growth: float) -> np.ndarray:
        times = [self._replica_us(x, growth) for x in plans if x.decode or x.prefill]
        return np.maximum.reduce(times) if times else np.zeros(self._stages)

    def _replica_us(self, plan: Plan, growth: float) -> np.ndarray:
        rows = len(plan.decode)
        context = sum(work.start for work in plan.decode) / max(1, rows) + growth
        if not plan.prefill:
            assert self.decode, "Only traffic with no reply of two tokens has no decode samples."
            return np.maximum(self.decode.device_us(rows, context), self.decode.host_us(rows))
        tokens = sum(work.length for work in plan.prefill)
        keys = sum(work.length * (work.start + work.length / 2) for work in plan.prefill)
        tokens_in_all = tokens + rows * (1 + self.drafts)
        device_us = self.prefill.device_us(tokens_in_all, keys / tokens_in_all)
        if rows and self.decode:  # they share the matmuls, but read their own keys
            reading = self.decode.attention_us(context) - self.decode.attention_us(0)
            device_us = device_us + rows * np.maximum(0, reading)
        return np.maximum(device_us, self.prefill.host_us(tokens_in_all))


def _interpolate(knots: Sequence[float], values: Sequence[np.ndarray], at: float) -> np.ndarray:
    """Beyond either end, the nearest two knots are extrapolated."""
    upper = min(max(1, bisect_left(knots, at)), len(knots) - 1)
    share = (at - knots[upper - 1]) / (knots[upper] - knots[upper - 1])
    return values[upper - 1] + share * (values[upper] - values[upper - 1])
