"""Climbs the ladder. Each rung has a process of its own, so that none can take the others down."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ascend_xla_backend.runtime.acl.settings import BUILD_TIMEOUT, GRAPHS, TIMEOUT
from ascend_xla_backend.selftest import trial
from ascend_xla_backend.selftest.finding import Finding, Outcome, Stage
from ascend_xla_backend.selftest.ladder import CARD, COPY, Rung, all_needs

HOST_SECONDS = 300  # for a stage that needs neither the card nor its compiler
# A process has limits of its own, and then needs time to close the card. It is killed only if a
# stage takes this many times its limit, and these seconds more.
_PATIENCE = 4
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.1
_MAX_LOG_BYTES = 8000  # of each end of a log
_UPSETTING = (Outcome.FAULT, Outcome.HANG, Outcome.CRASH)  # these can leave a card failing


@dataclass(frozen=True)
class Limits:
    """How often a rung runs, and the seconds for each wait on the card and for each build."""

    runs: int
    card_seconds: float
    build_seconds: float

    def of_stage(self, stage: Stage) -> float:
        """Returns the seconds after which a process in some stage is killed."""
        if stage in (Stage.STARTING, Stage.PREPARING):
            return HOST_SECONDS
        if stage == Stage.BUILDING:
            return self.build_seconds + _GRACE_SECONDS
        return _PATIENCE * self.card_seconds + _GRACE_SECONDS


@dataclass(frozen=True)
class Result:
    """How a rung ended. `log` is what its process printed, and `compiler_log` a failed build's."""

    rung: Rung
    finding: Finding
    seconds: float = 0
    log: str = ""
    compiler_log: str = ""


def climb(rungs: Sequence[Rung], limits: Limits) -> Iterator[Result]:
    """Yields each rung's result. One that could say nothing new, or cannot run, is skipped."""
    failed: list[str] = []
    devices = 1
    halt = ""
    for number, rung in enumerate(rungs, 1):
        reason = halt
        if missing := [name for name in failed if name in all_needs(rung)]:
            reason = f"It needs {missing[0]}, which failed."
        elif rung.devices > devices:
            reason = f"It needs {rung.devices} devices, and there is {devices}."
        if reason:
            yield Result(rung, Finding(outcome=Outcome.SKIPPED, summary=reason))
            continue
        result = run_rung(rung, limits)
        finding = result.finding
        devices = finding.card.devices if finding.card else devices
        yield result
        if finding.has_failed:
            failed.append(rung.name)
        needs_look = finding.outcome in _UPSETTING and rung not in (CARD, COPY)
        if needs_look and number < len(rungs) and run_rung(COPY, limits).finding.has_failed:
            halt = f"After {rung.name}, the card cannot run {COPY.name}. Reset it with `npu-smi`."


def run_rung(rung: Rung, limits: Limits) -> Result:
    """Runs a rung in a new process, with an empty cache so that its library is really built."""
    started = time.monotonic()
    with TemporaryDirectory(prefix="ascend-selftest-") as scratch:
        cache, state, log = (Path(scratch, name) for name in ("cache", "finding.json", "output"))
        settings = {
            "XDG_CACHE_HOME": str(cache),
            "JAX_PLATFORMS": "cpu",
            TIMEOUT: str(limits.card_seconds),
            BUILD_TIMEOUT: str(limits.build_seconds),
            GRAPHS: str(int(rung.uses_graphs)),
        }
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", trial.__name__, rung.name, str(limits.runs), state],
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        finding = _watch(process, state, limits)
        compiler_log = "\n".join(map(_both_ends, cache.rglob("*.log")))
        return Result(rung, finding, time.monotonic() - started, _both_ends(log), compiler_log)


def _watch(process: "subprocess.Popen[bytes]", state: Path, limits: Limits) -> Finding:
    """Waits for a process to end or to overstay a stage, and returns what it found."""
    finding = Finding()
    since = time.monotonic()
    status = None
    try:
        while status is None and time.monotonic() - since < limits.of_stage(finding.stage):
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(_POLL_SECONDS)
            if (latest := Finding.read(state)) != finding:
                finding = latest
                since = time.monotonic()
    finally:
        process.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot die
            process.wait(_GRACE_SECONDS)
    if finding.has_failed or (finding.outcome and status == 0):
        return finding

    doing = f"in run {finding.run}" if finding.stage == Stage.RUNNING else f"while {finding.stage}"
    if status is None:
        finding.outcome = Outcome.HANG
        ending = f"was killed after {limits.of_stage(finding.stage):g} s without progress"
    else:
        finding.outcome = Outcome.CRASH
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        ending = f"ended ({cause})"
    finding.summary = f"The process {ending}, {doing}."
    return finding


def _both_ends(log: Path) -> str:
    """Returns a log, without its middle if it is long."""
    with log.open("rb") as file:
        head = file.read(_MAX_LOG_BYTES)
        left_out = max(0, log.stat().st_size - 2 * _MAX_LOG_BYTES)
        file.seek(left_out, os.SEEK_CUR)
        gap = f"\n[{left_out:,} bytes are left out]\n".encode() if left_out else b""
        return (head + gap + file.read(_MAX_LOG_BYTES)).decode(errors="replace").strip()
