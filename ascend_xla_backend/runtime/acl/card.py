"""The cards of this machine, which are opened once for the whole process."""

import atexit
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from itertools import count
from typing import TypeVar

from ascend_xla_backend.chip import Chip, shipped_chip, shipped_names
from ascend_xla_backend.errors import AscendError, DeviceError, DeviceLost
from ascend_xla_backend.runtime.acl import failures
from ascend_xla_backend.runtime.acl.binding import CallFailed
from ascend_xla_backend.runtime.acl.cann import Cann, find_cann
from ascend_xla_backend.runtime.acl.device import Device
from ascend_xla_backend.runtime.acl.driver import Driver
from ascend_xla_backend.runtime.acl.settings import Settings, read_settings

Devices = Mapping[int, Device]  # by rank

_GRACE_SECONDS = 5  # lets ACL's own time limit pass first, since that frees the device's thread
_CLOSING_SECONDS = 20
_EXIT_SECONDS = 30
_SERIALS = count()
_T = TypeVar("_T")


class Card:
    """The devices that this process can see, which all have one chip. Each is opened when needed.

    After a fault or a time-out it closes itself, and everything on it is lost.
    """

    def __init__(self, driver: Driver, settings: Settings) -> None:
        self.acl = driver.acl
        self.settings = settings
        self.lock = threading.RLock()  # so that every device takes its work in the same order
        self.loss: DeviceLost | None = None  # why it was closed
        self._driver = driver
        self._serial = next(_SERIALS)
        self._devices: list[Device] = []
        self._is_busy = False  # it stays set if Ctrl-C ends a wait
        self.device_count = driver.start(settings.timeout)
        try:
            self.chip, self.cube_cores = self._identify()
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<Card {self._serial}>"

    def require_chip(self, chip: Chip) -> None:
        """Refuses a chip whose code cannot run here. A chip file that extends the card's can."""
        if chip.base != self.chip.name:
            raise DeviceError(
                f"This is for the {chip.name}, but the card's chip is the {self.chip.name}.",
                fix=f"Compile for the {self.chip.name}, which is the default on this card.",
            )
        if chip.groups > self.cube_cores:
            raise DeviceError(
                f"The {chip.name} has {chip.groups} cube cores, but this device offers "
                f"{self.cube_cores}.",
                fix=f'Give a chip file with `extends = "{chip.base}"` and '
                f"`groups = {self.cube_cores}`.",
            )

    def devices(self, ranks: Sequence[int], first: int = 0) -> Devices:
        """Returns an open device for each of this process's ranks, in order from device `first`."""
        end = first + len(ranks)
        if end > self.device_count:
            where = f" from number {first} on" if first else ""
            raise DeviceError(
                f"{len(ranks)} ranks need a device each{where}, but CANN finds "
                f"{self.device_count}.",
                fix="Use a smaller layout, or list more in ASCEND_RT_VISIBLE_DEVICES.",
            )
        with self.lock:
            self._require_open()
            numbers = range(len(self._devices), end)
            if new := {n: Device(self.acl, n, self.settings.timeout) for n in numbers}:
                self._devices += new.values()
                self.each(new, lambda _, device: device.open(), "starting")
            return dict(zip(ranks, self._devices[first:end], strict=True))

    def each(
        self, devices: Devices, task: Callable[[int, Device], _T], doing: str
    ) -> dict[int, _T]:
        """Runs `task(rank, device)` on all the devices' threads at once, within the time limit.

        `doing` completes the message "Device 0 failed while ...".
        """
        with self.lock:
            self._require_open()
            futures = {n: x.worker.submit(partial(task, n, x)) for n, x in devices.items()}
            self._is_busy = True
            error = self._wait(devices, futures, doing)
            self._is_busy = False
            if error:
                if isinstance(error, DeviceLost):
                    self.close(error)
                raise error
            return {rank: future.result() for rank, future in futures.items()}

    def close(self, loss: DeviceLost | None = None) -> None:
        """Gives back all that is on the devices, and does not wait long for one that hangs."""
        if self.loss:
            return
        self.loss = loss or DeviceLost("The card was closed.")
        limit = min(_CLOSING_SECONDS, self.settings.timeout)
        closing = []
        if loss or self._is_busy:
            closing = [self._driver.worker.submit(device.abort) for device in self._devices]
            wait(closing, limit)
        # Whoever initialised ACL may still need a device. But only a reset clears a fault.
        resets = self._driver.is_ours or loss is not None
        for device in self._devices:
            closing.append(device.worker.submit(partial(device.close, resets)))
            device.worker.stop()
        self._driver.unfinished += wait(closing, limit).not_done

    def _identify(self) -> tuple[Chip, int]:
        """Asks the first device which chip it has, and how many cube cores it offers."""

        def ask(rank: int, device: Device) -> tuple[str, int]:
            return self.acl.soc_name(), device.cube_cores()

        name, cores = self.each(self.devices([0]), ask, "naming its chip")[0]
        try:
            return shipped_chip(name), cores
        except AscendError:
            raise DeviceError(
                f"The card's chip is {name or 'not named'}, which is not an Ascend A2 or A3.",
                fix=f"Use one of {', '.join(shipped_names())}, or choose the device `emulator`.",
            ) from None

    def _wait(
        self, devices: Devices, futures: Mapping[int, Future[_T]], doing: str
    ) -> BaseException | None:
        """Waits for all the tasks or for the first to fail, and returns what went wrong."""
        timeout = self.settings.timeout
        done, _ = wait(futures.values(), timeout + min(timeout, _GRACE_SECONDS), FIRST_EXCEPTION)
        for rank, future in futures.items():
            if future in done and (error := future.exception()):
                if isinstance(error, CallFailed):
                    return failures.explain(error, devices[rank].number, doing)
                return error
        for rank, future in futures.items():
            if future not in done:
                return failures.no_answer(devices[rank].number, doing, timeout)
        return None

    def _require_open(self) -> None:
        if self.loss:
            problem = f"What was on the card is lost. {self.loss.problem}"
            raise DeviceLost(problem, fix="Load the model or the arrays again.")


class _Process:
    """What this process has opened."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.drivers: dict[Cann, Driver] = {}
        self.card: Card | None = None


_PROCESS = _Process()


def open_card() -> Card:
    """Returns the process's Card. It opens a new one at first, and after the last was lost."""
    with _PROCESS.lock:
        if _PROCESS.card and not _PROCESS.card.loss:
            return _PROCESS.card
        settings = read_settings()
        cann = find_cann()
        if cann not in _PROCESS.drivers:
            _PROCESS.drivers[cann] = Driver(cann)
            # The last to register runs first, so this comes before torch_npu finalises its ACL.
            atexit.unregister(_at_exit)
            atexit.register(_at_exit)
        _PROCESS.card = Card(_PROCESS.drivers[cann], settings)
        return _PROCESS.card


def card_chip() -> Chip:
    """Returns the chip that the card reports."""
    return open_card().chip


def close_card() -> None:
    """Gives back all that this process has on the cards."""
    if _PROCESS.card:
        _PROCESS.card.close()


def _at_exit() -> None:
    close_card()
    if not all(driver.finish(_CLOSING_SECONDS) for driver in _PROCESS.drivers.values()):
        signal.alarm(_EXIT_SECONDS)  # kills the process if CANN's destructors hang as well
