"""What a pass costs one rank, as read from its Executable. Results are kept on disk.

A cost holds the sizes of collectives and not their times, so it serves every stack and mode.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import TypeAdapter

import ascend_xla_backend as ascend
import sharding
from ascend_xla_backend.graph.whole import cache as disk
from ascend_xla_backend.graph.whole.fingerprint import digest
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.steps import Collective, Launch
from ascend_xla_backend.tuning.store import revision
from ling_jax.engine import programs
from ling_jax.engine.modelled import balanced, padded_bytes, profile_step
from ling_jax.kernels.tuned import SHIPPED
from ling_jax.models.registry import family_of
from ling_jax.modules.base import Module, modules_in
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.steps import Pass, arguments_of, compile_pass, deployed_model
from sharding import cost

OUTSIDE_LAYERS = ("embedding", "head")  # named scopes that belong to no module
_PACKAGE = Path(__file__).parents[1]
_SOURCES_OF_A_STEP = ("checkpoint", "engine", "kernels", "models", "modules")
_Kept = TypeVar("_Kept")


@dataclass(frozen=True)
class Sent:
    """Equal collectives in one part of a model. `layers` has the layer of each."""

    place: str
    balanced: cost.Collective
    padded_bytes: int
    layers: tuple[int, ...]


@dataclass(frozen=True)
class LayerCost:
    """One layer's launches. The first layer's include the embedding, and the last's the head.

    Attributes:
        routed_us: The part of `time_us` that grows with the load on this rank's experts.
    """

    time_us: float
    routed_us: float
    launches: int


@dataclass(frozen=True)
class PassCost:
    """One pass's launches by the part of the model and by layer, and its collectives.

    Attributes:
        hidden_us: The communication that work would hide, if overlap was asked for.
    """

    places_us: dict[str, float]
    layers: list[LayerCost]
    collectives: list[Sent]
    hidden_us: float

    @property
    def launches(self) -> int:
        return sum(layer.launches for layer in self.layers)


@dataclass(frozen=True)
class Buffers:
    """The bytes of a pass's buffer plan, and of its largest kernel workspace."""

    activations: int
    workspace: int


class _Key(NamedTuple):
    """No digest holds the code of a family from another package, so its costs stay off the disk."""

    digest: str
    is_whole: bool


_ADAPTERS: dict[type, TypeAdapter[Any]] = {x: TypeAdapter(x) for x in (Buffers, PassCost)}
_known: dict[_Key, object] = {}


def pass_buffers(deployment: Deployment, run: Pass) -> Buffers:
    """Compiles a pass, unless its buffers are known."""
    key = _key("buffers", deployment, replace(run, batch=replace(run.batch, position=0)))
    if not (buffers := _load(key, Buffers)):
        executable = compile_pass(deployment, run)
        buffers = Buffers(executable.activation_bytes, executable.workspace_bytes)
        _save(key, buffers)
    return buffers


def pass_costs(
    deployment: Deployment, passes: Iterable[Pass], overlap: bool = False
) -> dict[Pass, PassCost]:
    """Compiles and profiles those of the passes whose costs are not known."""
    what = f"cost under {deployment.mode}" if overlap else "cost"
    keys = {run: _key(what, deployment, run) for run in passes}
    costs = {run: found for run, key in keys.items() if (found := _load(key, PassCost))}
    missing = sorted(keys.keys() - costs.keys(), key=_largest_first)
    for run, profile in _profile_all(deployment, missing):
        costs[run] = _summarise(deployment, run, profile, overlap)
        _save(keys[run], costs[run])
    return {run: costs[run] for run in keys}


def layer_scopes(deployment: Deployment) -> list[str]:
    """Returns the names under which the model's modules ask for their time to be reported."""
    scopes = {module.scope for module in modules_in(deployed_model(deployment))}
    return sorted(scopes - {Module.scope})


def _largest_first(run: Pass) -> tuple[int, str, int]:
    """The longest profiles start first, and passes that share an Executable come together."""
    return -run.batch.tokens, run.program.__name__, run.batch.position


def _profile_all(
    deployment: Deployment, passes: Iterable[Pass]
) -> Iterator[tuple[Pass, ascend.ExecutableProfile]]:
    """The simulation is native, so a second thread runs it while this one compiles.

    This one then takes on the profiles that have not begun.
    """
    pool = ThreadPoolExecutor(1)
    try:
        steps, futures = {}, {}
        for run in passes:
            steps[run] = compile_pass(deployment, run), arguments_of(deployment, run)
            futures[run] = pool.submit(_profile, deployment, *steps[run])
            pass_buffers(deployment, run)  # while its Executable is at hand
        for run, future in futures.items():
            if future.cancel():
                yield run, _profile(deployment, *steps[run])
        for run, future in futures.items():
            if not future.cancelled():
                yield run, future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _profile(
    deployment: Deployment, executable: ascend.Executable, arguments: PyTree
) -> ascend.ExecutableProfile:
    layout = deployment.layout.of_one_stage
    return profile_step(executable, arguments, layout, mode=deployment.mode)


def _summarise(
    deployment: Deployment, run: Pass, profile: ascend.ExecutableProfile, overlap: bool
) -> PassCost:
    model = deployed_model(deployment)
    scopes = (*layer_scopes(deployment), *OUTSIDE_LAYERS)
    routing = {module.scope for module in modules_in(model) if module.experts_per_token}
    count = len(model.layers)
    places_us = dict.fromkeys(scopes, 0.0) | {Module.scope: 0.0}
    time_us = [0.0] * count
    routed_us = [0.0] * count
    launches = Counter[int]()
    sent = defaultdict(list)
    for timed in profile.steps:
        place = _place(timed.step, scopes)
        layer = _layer(timed.step, run, count)
        if isinstance(timed.step, Collective):
            sent[place, balanced(timed.step), padded_bytes(timed.step)].append(layer)
            continue
        places_us[place] += timed.time_us
        time_us[layer] += timed.time_us
        launches[layer] += 1
        if timed.is_drawn and place in routing and timed.simulated:
            routed_us[layer] += timed.time_us - timed.simulated.simulation.launch_us
    in_turn_us = profile.time_us + profile.communication_us
    return PassCost(
        places_us,
        [LayerCost(time_us[n], routed_us[n], launches[n]) for n in range(count)],
        [Sent(*equal, tuple(layers)) for equal, layers in sent.items()],
        max(0, in_turn_us - profile.overlapped_us) if overlap else 0,
    )


def _place(step: Launch | Collective, scopes: Iterable[str]) -> str:
    """Returns the outermost of `scopes` that a step was traced in."""
    return next((name for name in step.scope.split("/") if name in scopes), Module.scope)


def _layer(step: Launch | Collective, run: Pass, count: int) -> int:
    """All that follows the stack of layers counts as the last of them, as does all drafting."""
    if numbered := re.match(r"layer_(\d+)", step.scope):
        return min(int(numbered[1]), count - 1)
    is_first = step.scope.startswith("embedding") and run.program is not programs.propose
    return 0 if is_first else count - 1


def _key(what: str, deployment: Deployment, run: Pass) -> _Key:
    layout = deployment.layout.of_one_stage
    model = deployment.config, deployment.weights, layout, dict(layout.rules), deployment.chip
    step = run.program.__name__, run.batch, run.drafts
    return _Key(
        digest([what, _sources(), revision([SHIPPED]), model, step]),
        family_of(deployment.config).build.__module__.startswith("ling_jax."),
    )


@cache
def _sources() -> str:
    """Returns a digest of the code that makes a step. The disk cache adds the compiler's."""
    folders = [*(_PACKAGE / name for name in _SOURCES_OF_A_STEP), Path(sharding.__file__).parent]
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    paths += (Path(__file__).with_name(name) for name in ("costs.py", "formats.py", "steps.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _load(key: _Key, kind: type[_Kept]) -> _Kept | None:
    if key not in _known and key.is_whole:
        _known[key] = disk.load(key.digest, _ADAPTERS[kind].validate_json)
    return cast(_Kept | None, _known.get(key))


def _save(key: _Key, value: Buffers | PassCost) -> None:
    _known[key] = value
    if key.is_whole:
        disk.save(key.digest, _ADAPTERS[type(value)].dump_json(value).decode())
