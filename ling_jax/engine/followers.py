"""Lets one process lead the others of a layout, as a server must, since only it has the requests.

The leader schedules and samples. Before each call on the devices, its runner sends the arguments
to the followers, which make the same call. They travel as JSON, so nothing received is ever run.
"""

import base64
import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from ling_jax.engine.devices import JaxDevices
from ling_jax.engine.drawing import Draws, Settings
from ling_jax.engine.runner import InFlight, Runner
from ling_jax.kernels.rows import Rows
from ling_jax.modules.step import Patches, Step
from sharding import hosts

_CLASSES = {kind.__name__: kind for kind in (Step, Rows, Draws, Settings)}


@contextmanager
def leading(runner: Runner) -> Iterator[None]:
    """Has the followers repeat the runner's calls until the block ends, and then stop."""

    def announce(*call: object) -> None:
        hosts.broadcast(json.dumps(call, default=_as_json).encode())

    with hosts.led():
        runner.announce = announce
        yield
        announce("stop")


def follow(runner: Runner, device: JaxDevices) -> None:
    """Repeats the leader's calls until it stops. Passes are collected in the order they began."""
    in_flight = deque[InFlight]()
    with hosts.led(), device.context():
        while True:
            match json.loads(hosts.broadcast(), object_hook=_from_json):
                case "copy", copies:
                    runner.copy(copies)
                case "encode_image", patches:
                    runner.encode_image(Patches(*patches))
                case "forward", step, draws, wants_logits:
                    in_flight.append(runner.forward(step, draws, wants_logits))
                case ("collect",):
                    latest = in_flight.popleft()
                    runner.collect(latest)
                case "all_logits", shifted:
                    runner.all_logits(latest.hidden, shifted)
                case "draft", shifted, wanted:
                    runner.draft(latest.hidden, shifted, wanted)
                case _:
                    return


def _as_json(value: object) -> dict[str, object]:
    if is_dataclass(value):
        return {"class": type(value).__name__, **vars(value)}
    array = np.asarray(value)
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.str, "shape": array.shape, "data": data}


def _from_json(fields: dict[str, Any]) -> object:
    if "class" in fields:
        return _CLASSES[fields.pop("class")](**fields)
    data = base64.b64decode(fields["data"])
    return np.frombuffer(data, fields["dtype"]).reshape(fields["shape"])
