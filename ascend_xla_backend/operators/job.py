"""What the stages of one build share."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import jax

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.files import Json, read_text
from ascend_xla_backend.graph.plan import Plan, make_plan
from ascend_xla_backend.operators.accuracy import Case
from ascend_xla_backend.operators.endpoint import Endpoint
from ascend_xla_backend.operators.maths import Maths
from ascend_xla_backend.operators.request import Request
from ascend_xla_backend.operators.specification import Specification
from ascend_xla_backend.operators.state import Note, State, digest, typed
from ascend_xla_backend.tuning.verify import ranks_floats

_T = TypeVar("_T")
Needs = Collection[object]  # all that a stage depends on. It is rerun if their digest changes


class Retry(Exception):
    """A gate has failed, and the log now holds a remedy. The build starts over, and heeds it."""


@dataclass(frozen=True)
class Options:
    """A build's settings. `rounds` bounds the repairs, and how often a model is asked again."""

    endpoint: Endpoint | None = None
    rounds: int = 3
    say: Callable[[str], None] = lambda _: None


@dataclass(frozen=True)
class Widening:
    """A remedy in the log: the paths of the operations to compute in float32."""

    wide: list[str]


@dataclass(frozen=True)
class TuningResult:
    """The winning schedule, with its modelled time and its error on each case."""

    schedule: list[list[int]]
    time_us: float
    roofline_us: float
    errors: dict[str, float]


@dataclass
class Job:
    """One round of a build. It caches what it works out from the artefacts and the log."""

    request: Request
    options: Options
    state: State
    # The first stage sets these.
    specification: Specification = field(init=False)
    maths: Maths = field(init=False)
    chip: Chip = field(init=False)

    def note(self, stage: str, text: str, topic: str | None = None, heed: Json = None) -> None:
        """Prints a line and adds it to the log. `heed` is for later rounds on the same `topic`."""
        text = "".join(x if x.isprintable() or x == "\n" else "?" for x in text)
        self.state.log.append(Note(stage, text, topic, heed))
        self.options.say(f"{stage:10} " + text.replace("\n", "\n" + " " * 11))

    def artefact(self, stage: str, name: str, kind: type[_T]) -> _T:
        """Reads a JSON file that an earlier stage wrote, as a `kind`."""
        path = self.state.folder / stage / name
        return typed(json.loads(read_text(path)), kind, path)

    def made_by(self, *stages: str) -> list[dict[str, str]]:
        """Returns the hashes of these stages' artefacts, for a stage that depends on them."""
        return [self.state.stages[stage].artefacts for stage in stages]

    @property
    def tolerance(self) -> float:
        assert self.specification.tolerance
        return self.specification.tolerance

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [x.type for x in self.specification.inputs.values()]

    @property
    def has_ties(self) -> bool:
        """Whether a near tie can give the function quite another integer result."""
        return ranks_floats(self.maths.closed)

    def cases(self) -> Iterator[Case]:
        return map(self.case, self.specification.cases)

    def case(self, name: str) -> Case:
        return Case.load(self.state.folder / "reference" / f"{name}.npz", self.specification)

    @property
    def precision_topic(self) -> str:
        """The log's topic for remedies. One holds for one function, reference and tolerance."""
        return digest(self.maths.fingerprint, self.made_by("reference"), self.tolerance)

    @property
    def widenings(self) -> list[list[str]]:
        """What each design so far has done in float32. The last is the present one."""
        return [[], *(x.wide for x in self.state.remembered(self.precision_topic, Widening))]

    @cached_property
    def plan(self) -> Plan:
        name = str(self.specification.name)
        return make_plan(self.maths.closed, self.chip, name, self.widenings[-1])
