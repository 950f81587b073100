"""Runs a search: it estimates every candidate, times the leaders, and explains the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.search.candidates import Candidate, Rejection, candidates_of
from ling_jax.planner.search.frontier import Point, simulated_frontier, steady_points, unbeaten
from ling_jax.planner.search.instance import Correction, Instance
from ling_jax.planner.search.sizing import Goal, Sizing

DEFAULT_FINALISTS = 3

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Findings:
    """What a search found.

    Attributes:
        answer: The fewest cards on offer that were timed, simulated and seen to pass.
        runner_up: An estimate that would beat the answer or stand in for one, and was not timed.
        apart: The best pair of separate prefill and decode pools.
        points: The steady states of all the candidates.
    """

    goal: Goal
    answer: Sizing | None
    runner_up: Sizing | None
    apart: Sizing | None
    frontier: list[Point]
    points: list[Point]
    rejections: list[Rejection]
    candidates: int
    timed: int


def run_search(
    bases: Sequence[Deployment],
    workloads: Sequence[Workload],
    goal: Goal,
    finalists: int | None,
    progress: Progress,
) -> Findings:
    """Searches each base's topology and weight format. It times at most `finalists` candidates.

    By default it stops as soon as no estimate needs fewer cards than a timed answer.
    """
    found: list[Candidate | Rejection] = []
    for base in bases:
        progress(f"Fitting layouts on {base.layout.topology.name} in {base.weights}")
        found += candidates_of(base, workloads, goal.traffic)
    search = _Search([x for x in found if isinstance(x, Candidate)], goal)
    most = finalists or DEFAULT_FINALISTS
    while len(search.timed) < most and (candidate := search.next_to_time()):
        if finalists is None and search.timed and not search.could_do_better:
            break
        number = f"{len(search.timed) + 1} of at most {most}"
        progress(f"Timing finalist {number}: {describe(candidate)}")
        search.time(candidate)
    progress("Simulating the frontier")
    return search.findings([x for x in found if isinstance(x, Rejection)])


def describe(candidate: Candidate) -> str:
    workload = candidate.workload
    settings = f"batched tokens {workload.batched_tokens:,}, drafts {workload.drafts}"
    return f"{candidate.layout} in {candidate.deployment.weights}, {settings}"


class _Search:
    def __init__(self, candidates: list[Candidate], goal: Goal) -> None:
        self._candidates = candidates
        self._goal = goal
        self._confirmed: dict[tuple[Instance, ...], Sizing] = {}
        self._corrections: list[Correction] = []
        self.timed: dict[Candidate, Instance] = {}
        self._estimate(Correction())

    def time(self, candidate: Candidate) -> None:
        self.timed[candidate] = Instance.timed(candidate, self._goal.traffic)
        self._corrections.append(self.timed[candidate].correction())
        self._estimate(Correction(*map(geometric_mean, zip(*self._corrections, strict=True))))

    def next_to_time(self) -> Candidate | None:
        """Returns one that the best sizing rests on, or else one from an end of the frontier."""
        best = [x for x in self._sizings if _is_possible(x)][:1]
        frontier = unbeaten(self._points)
        instances = [pool.instance for sizing in best for pool in sizing.pools]
        instances += (point.instance for point in frontier[-1:] + frontier[:1])
        return next((x.candidate for x in instances if not x.is_timed), None)

    @property
    def answer(self) -> Sizing | None:
        return next(
            (x for x in self._sizings if x.result and _is_possible(x) and x.is_on_offer), None
        )

    @property
    def runner_up(self) -> Sizing | None:
        best = next(filter(_is_possible, self._sizings), None)
        answer = self.answer
        return best if best and (not answer or best.cards < answer.cards) else None

    @property
    def could_do_better(self) -> bool:
        return self.runner_up is not None and self.runner_up.is_on_offer

    def findings(self, misfits: list[Rejection]) -> Findings:
        answer = self.answer
        return Findings(
            self._goal,
            answer,
            self.runner_up,
            apart=next((x for x in self._sizings if len(x.pools) == 2), None),
            frontier=simulated_frontier(self._points),
            points=self._points,
            rejections=[*self._explanations(answer), *misfits],
            candidates=len(self._candidates),
            timed=len(self.timed),
        )

    def _estimate(self, correction: Correction) -> None:
        traffic = self._goal.traffic
        self._instances = [
            self.timed.get(x) or Instance.estimated(x, traffic, correction)
            for x in self._candidates
        ]
        self._points = [point for x in self._instances for point in steady_points(x)]
        self._sizings = sorted(self._all_sizings(), key=lambda sizing: sizing.merit)

    def _all_sizings(self) -> Iterator[Sizing]:
        """Two pools must hold their caches alike, and may be of any timed instances too."""
        alike = defaultdict(list)
        for instance in self._instances:
            candidate = instance.candidate
            kind = (
                candidate.layout.topology,
                candidate.deployment.weights,
                candidate.workload.drafts,
            )
            alike[kind, False].append(instance)
            if instance.is_timed:
                alike[kind, True].append(instance)
        sizings = [
            *map(self._goal.together, self._instances),
            *map(self._goal.apart, alike.values()),
        ]
        for sizing in filter(None, sizings):
            instances = tuple(pool.instance for pool in sizing.pools)
            if not all(x.is_timed for x in instances) or not _is_near_the_offer(sizing):
                yield sizing
                continue
            if instances not in self._confirmed:
                self._confirmed[instances] = self._goal.confirm(sizing)
            yield self._confirmed[instances]

    def _explanations(self, answer: Sizing | None) -> Iterator[Rejection]:
        """Explains each layout and format by its best budget and drafts."""
        chosen = [_kind(pool.instance) for pool in answer.pools] if answer else []
        reasons: dict[tuple[object, str], Rejection | None] = dict.fromkeys(chosen)
        for sizing in sorted(self._sizings, key=lambda x: (not _is_possible(x), x.merit)):
            if len(sizing.pools) == 1:
                instance = sizing.pools[0].instance
                reasons.setdefault(_kind(instance), _rejection(instance, _why_not(sizing, answer)))
        for instance in sorted(self._instances, key=lambda x: x.steady(1).token_ms):
            reasons.setdefault(_kind(instance), _rejection(instance, self._why_never(instance)))
        return filter(None, reasons.values())

    def _why_never(self, instance: Instance) -> str:
        if not instance.most_clients:
            return "its compiled steps leave no room for a sequence"
        alone = instance.steady(1)
        if alone.token_ms > self._goal.limits.token_ms:
            return f"even for one user, a token takes {alone.token_ms:,.1f} ms"
        return f"even for one user, the first token takes {alone.first_token_ms:,.0f} ms"


def _is_possible(sizing: Sizing) -> bool:
    return sizing.result is None or sizing.result.passes


def _is_near_the_offer(sizing: Sizing) -> bool:
    """Whether a simulation might fit it on the machines, even if its estimate does not."""
    return sizing.devices <= 2 * sizing.pools[0].instance.candidate.layout.topology.devices


def _kind(instance: Instance) -> tuple[object, str]:
    return instance.candidate.layout, instance.candidate.deployment.weights


def _rejection(instance: Instance, reason: str) -> Rejection:
    basis = "timed" if instance.is_timed else "estimated"
    candidate = instance.candidate
    return Rejection(candidate.layout, candidate.deployment.weights, f"{reason} ({basis})")


def _why_not(sizing: Sizing, answer: Sizing | None) -> str:
    if sizing.result and sizing.result.is_overloaded:
        return f"on all {sizing.cards} cards, requests would always be queuing"
    if sizing.result and not sizing.result.passes:
        result = sizing.result
        return (
            f"on all {sizing.cards} cards, {result.within_limits:.0%} of requests are within the "
            f"limits, at {result.token_ms:,.1f} ms a token and {result.first_token_ms:,.0f} to "
            "the first"
        )
    if not sizing.is_on_offer:
        return f"it needs {sizing.cards:,} cards, which is more than the offer"
    if answer and sizing.cards == answer.cards:
        return f"it needs as many cards, and a token takes {sizing.token_ms:,.1f} ms"
    return f"it needs {sizing.cards:,} card{'s' * (sizing.cards > 1)}"
