"""Says how far a long compilation has come."""

import sys
import time

SECONDS_ON_A_TERMINAL = 5
SECONDS_IN_A_LOG = 30


class CompileProgress:
    """Writes a line to standard error every few seconds, so a short compilation writes none."""

    def __init__(self) -> None:
        self._last_line = time.monotonic()

    def __call__(self, activity: str, finished: int, total: int) -> None:
        now = time.monotonic()
        if finished == 0:
            self._last_line = now
        interval = SECONDS_ON_A_TERMINAL if sys.stderr.isatty() else SECONDS_IN_A_LOG
        if now - self._last_line >= interval:
            print(f"{activity} for Ascend: {finished} of {total}", file=sys.stderr, flush=True)
            self._last_line = now
