"""Replays a function's launches as a captured graph, which spares the host one call for each."""

import logging
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from weakref import WeakSet

from ascend_xla_backend.errors import DeviceError
from ascend_xla_backend.runtime.acl import failures
from ascend_xla_backend.runtime.acl.binding import CallFailed
from ascend_xla_backend.runtime.acl.card import Card, Devices
from ascend_xla_backend.runtime.acl.device import Device, Resource
from ascend_xla_backend.runtime.acl.settings import GRAPHS

logger = logging.getLogger(__name__)
QueueWork = Callable[[int, Device], None]  # puts a rank's work on its device's stream

_MAX_KEPT = 8  # sets of addresses for one function
_WARNED: WeakSet[Card] = WeakSet()


class Graphs:
    """The graphs of one function. A graph fixes its addresses, so there is one for each set.

    A set is captured when it comes a second time. By then HCCL has made the allocations of its
    first use, which a capture forbids, and a call that never recurs has cost nothing.
    """

    def __init__(self, card: Card, devices: Devices, name: str, can_capture: bool) -> None:
        self._card = card
        self._devices = devices
        self._name = name
        self._can_capture = can_capture and card.settings.uses_graphs
        self._recent: dict[Hashable, Mapping[int, Resource] | None] = {}  # the latest is last

    def fastest(self, addresses: Hashable, launch: QueueWork) -> QueueWork:
        """Returns `launch`, or the replay of a graph that does the same at these addresses."""
        if not self._can_capture:
            return launch
        graphs = None
        if addresses in self._recent:
            graphs = self._recent.pop(addresses) or self._capture(launch)
        self._recent[addresses] = graphs
        if len(self._recent) > _MAX_KEPT:
            del self._recent[next(iter(self._recent))]
        return partial(_replay, graphs) if graphs else launch

    def _capture(self, launch: QueueWork) -> Mapping[int, Resource] | None:
        """Returns a graph for every rank, or for none."""

        def capture(rank: int, device: Device) -> Resource | str:
            try:
                return device.capture(partial(launch, rank, device))
            except CallFailed as failure:
                return failures.describe(failure)
            except DeviceError as error:  # this CANN has no graphs
                return error.problem.rstrip(".")

        outcomes = self._card.each(self._devices, capture, f"capturing {self._name}")
        graphs = {rank: x for rank, x in outcomes.items() if isinstance(x, Resource)}
        if len(graphs) == len(outcomes):
            return graphs
        self._can_capture = False
        self._recent.clear()
        if self._card not in _WARNED:
            _WARNED.add(self._card)
            reason = next(x for x in outcomes.values() if isinstance(x, str))
            logger.warning(
                "%s could not be captured as a graph: %s. Its kernels are launched one by one, "
                "which is slower. Set %s=0 not to try.",
                self._name,
                reason,
                GRAPHS,
            )
        return None


def _replay(graphs: Mapping[int, Resource], rank: int, device: Device) -> None:
    device.replay(graphs[rank])
