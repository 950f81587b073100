"""Sets the stand-in up, injects its faults and reads its counters."""

import ctypes
import json
import os
import shutil
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import pytest

from ascend_xla_backend.chip import find_chip
from tests.stand_in.clock import Clock
from tests.stand_in.service import Service

ALWAYS = -1  # for `times`
_ANY_DEVICE = -1


@dataclass(frozen=True)
class Settings:
    """The machine that the stand-in plays. By default it has eight 910B3s."""

    devices: int = 8
    soc: str = "Ascend910B3"
    cube_cores: int = 20
    memory_bytes: int = 64 * 2**30  # of each device
    ub_bytes: int = 192 * 2**10
    l2_bytes: int = 192 * 2**20
    hccl_timeout_ms: int = 60_000  # for ranks to join, or to reach a collective
    delay_ms: int = 200  # before queued work starts, unless a host thread waits
    # What the host takes to queue a launch, a replay, a copy or an event, by the device's clock. A
    # stream with nothing else to do idles meanwhile, and the time between two events includes that.
    queueing_us: int = 0
    # Host pointers pass as device ones, unchecked, and queued work is done before its call returns.
    # It lets PyTorch's CPU tensors play a card's.
    host_tensors: bool = False
    # A kernel's array may be shorter than it was compiled for. An access past its end is a fault.
    short_arrays: bool = False
    computes: bool = True  # If not, kernels only take time, which lets large ones be timed quickly.


@dataclass(frozen=True)
class Counters:
    """What one process has done on all devices. Subtract two to find what happened between them.

    Queued work counts when it runs, so a replayed graph's launches and copies count each time.
    """

    allocations: int = 0  # on a device, or pinned on the host
    copies_to_device: int = 0
    copies_to_host: int = 0
    copies_on_device: int = 0
    copies_on_host: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    bytes_on_device: int = 0
    bytes_on_host: int = 0
    fills: int = 0
    launches: int = 0
    replays: int = 0
    collectives: int = 0  # once for all ranks
    synchronisations: int = 0
    unlimited_waits: int = 0  # synchronisations without a time limit
    faults_injected: int = 0
    reclaimed: int = 0  # allocations, streams, events and graphs left for a device's reset to free
    live_allocations: int = 0
    live_bytes: int = 0  # on devices
    live_streams: int = 0
    live_events: int = 0
    live_graphs: int = 0
    live_communicators: int = 0
    open_devices: int = 0
    calls: Counter = field(default_factory=Counter)  # by function; a direct launch is "LAUNCH"

    @classmethod
    def from_json(cls, text):
        numbers = json.loads(text)
        return cls(**numbers | {"calls": Counter(numbers["calls"])})

    @property
    def live(self):
        """The kinds of object that are held, with their counts. It is empty if nothing leaks."""
        return {name: n for name, n in vars(self).items() if name.startswith("live_") and n}

    def __sub__(self, earlier):
        return Counters(**{name: n - getattr(earlier, name) for name, n in vars(self).items()})


class StandIn:
    """The stand-in at `home`, loaded into this process. While open, it is the process's CANN.

    Settings and faults hold here, and in each child process that starts afterwards. Each process
    has devices of its own, and counts a fault's `after` and `times` for itself.
    """

    def __init__(self, home):
        self.home = home
        # Loading them all does for this process what LD_LIBRARY_PATH does for its children.
        self.acl, self.hccl, _ = (
            ctypes.CDLL(str(home / f"lib64/lib{name}.so"))
            for name in ("ascendcl", "hccl", "runtime")
        )
        self.acl.StandInCounters.restype = ctypes.c_char_p

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="stand-in-"))  # short enough for a socket
        self._service = Service(self._folder / "socket")
        self._patch = pytest.MonkeyPatch()
        self._patch.setenv("ASCEND_HOME_PATH", str(self.home))
        self._patch.setenv("LD_LIBRARY_PATH", str(self.home / "lib64"), prepend=os.pathsep)
        self._patch.setenv("STAND_IN_FOLDER", str(self._folder))
        self.reset()
        self.restart()
        return self

    def __exit__(self, *_):
        misuses = self.take_misuses()
        self._patch.undo()
        self._service.shutdown()
        self._service.server_close()
        shutil.rmtree(self._folder)
        assert not misuses, "\n".join(misuses)

    @property
    def environment(self):
        """The environment for a child process, which is also this process's own."""
        return dict(os.environ)

    def configure(self, **settings):
        """Changes some of the `Settings`."""
        self._settings = replace(self._settings, **settings)
        self._publish_settings()

    def use_clock(self, chip, *, warm_l2=True, noise=0.0, seed=0):
        """Makes events follow the timing model, for a chip's name, its file or a `Chip`.

        Without `warm_l2`, every launch takes what `ascend.profile` gives. `noise` is the relative
        standard deviation of each launch's time. With no clock, a launch takes the emulator's time.
        """
        self._service.clock = Clock(find_chip(chip), warm_l2, noise, seed)
        self._publish_settings()

    def fail(self, function, code, *, after=0, times=1, device=_ANY_DEVICE):
        """Makes a function return `code`, after `after` other calls. `device` is the caller's."""
        self._inject("fail", function, code, after, times, device)

    def stall(self, function, *, after=0, device=_ANY_DEVICE):
        """Makes a call of a function wait until `clear_faults`, as with a driver that is stuck."""
        self._inject("stall", function, 0, after, 1, device)

    def fault(self, kernel="", code=507015, *, after=0, times=1, device=_ANY_DEVICE):
        """Makes a kernel fault. Every later wait on its device gives `code`, until that is reset.

        Here and below, `kernel` is any part of a kernel's name, or of an HCCL function's.
        """
        self._inject("fault", kernel, code, after, times, device)

    def hang(self, kernel="", *, after=0, times=1, device=_ANY_DEVICE):
        """Makes a kernel run until its stream is aborted or destroyed, or its device is reset."""
        self._inject("hang", kernel, 0, after, times, device)

    def corrupt(self, kernel="", *, after=0, times=ALWAYS, device=_ANY_DEVICE):
        """Makes the first 64 bytes of each of a kernel's results wrong."""
        self._inject("corrupt", kernel, 0, after, times, device)

    def crash(self, kernel="", *, after=0):
        """Makes a kernel end a child process with SIGSEGV. This process is spared."""
        self._faults.append(f"inject crash 0 {after} 1 {_ANY_DEVICE} {kernel}")
        self._publish_settings()

    def break_compiler(self, message="the test injected this failure"):
        (self._folder / "compiler_error").write_text(message)

    def clear_faults(self):
        """Withdraws the faults that have yet to strike, and mends the compiler."""
        self._faults = []
        self._obey("clear_faults")
        (self._folder / "compiler_error").unlink(missing_ok=True)
        self._publish_settings()

    def counters(self):
        """Returns this process's counters. All but the live ones start at 0 in each test."""
        return Counters.from_json(self.acl.StandInCounters())

    def child_counters(self):
        """Returns the last counters of each child process that loaded ACL and exited normally."""
        return list(map(Counters.from_json, self._lines("counters")))

    def compilations(self):
        """Returns the arguments of each run of the compiler, in any process."""
        return self._lines("compilations")

    def take_misuses(self):
        """Returns and forgets what the stand-in rejected as a caller's mistake, in any process."""
        misuses = self._lines("misuses")
        (self._folder / "misuses").unlink(missing_ok=True)
        return misuses

    def reset(self):
        """Restores the defaults, and ends hangs and faults. What the process holds stays valid."""
        self._obey("recover", "clear_counters")
        self._settings = Settings()
        self._service.clock = None
        self.clear_faults()
        for name in ("counters", "compilations"):
            (self._folder / name).unlink(missing_ok=True)

    def restart(self):
        """Frees all that the process holds, and forgets `aclInit`, as if the process were new."""
        self._obey("restart", "clear_counters")

    def _inject(self, action, target, code, after, times, device):
        command = f"inject {action} {code} {after} {times} {device} {target}"
        self._faults.append(command)
        self._obey(command)
        self._publish_settings()

    def _publish_settings(self):
        has_clock = self._service.clock is not None
        settings = asdict(self._settings) | {"folder": self._folder, "has_clock": has_clock}
        commands = [
            f"set {name} {int(value) if isinstance(value, bool) else value}"
            for name, value in settings.items()
        ]
        self._obey(*commands)
        self._patch.setenv("STAND_IN_COMMANDS", "\n".join(commands + self._faults))

    def _obey(self, *commands):
        self.acl.StandInObey("\n".join(commands).encode())

    def _lines(self, name):
        path = self._folder / name
        return path.read_text().splitlines() if path.exists() else []
