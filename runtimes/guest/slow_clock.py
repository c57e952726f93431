"""Delays input to vim while the clock is slow to read, as it is in gVisor's first second after a wake.

To poll for input, vim reads the clock twice and waits for zero minus the difference. If a millisecond has
passed, it takes the negative result to mean for ever, and stops in mid-command until another key comes.
That almost never happens when a reading takes nanoseconds. But until gVisor has calibrated its vDSO, each
reading is a system call, at which a busy host may run something else.
"""

import re
import time
from itertools import pairwise

from runtimes.guest import processes
from runtimes.guest.streams import uplink

# Some kernels never have a fast clock.
MAX_HOLD_SECONDS = 2.0
# Measured: about 80 ns through the vDSO, and at least 1,200 ns as a system call.
_SLOW_READING_NS, _READINGS = 600, 10
_VIM = re.compile(r"(r?vim?|r?view|vimdiff|editor)(\.\w+)?")


def _clock_is_slow() -> bool:
    times = [time.time_ns() for _ in range(_READINGS)]
    return min(later - earlier for earlier, later in pairwise(times)) > _SLOW_READING_NS


class SlowClock:
    def __init__(self) -> None:
        self._epoch = 0
        self._hold_until = 0.0

    def would_stall_vim(self) -> bool:
        # A wake always brings a new epoch.
        if self._epoch != uplink.epoch:
            self._epoch, self._hold_until = uplink.epoch, time.monotonic() + MAX_HOLD_SECONDS
        if time.monotonic() >= self._hold_until:
            return False
        return _clock_is_slow() and any(_VIM.fullmatch(process.name) for process in processes.living())


slow_clock = SlowClock()
