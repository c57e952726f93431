"""Gives each call of a driver a deadline and a line in the log, and makes any failure a RuntimeFailure."""

import asyncio
import logging
import time
from functools import partial
from typing import Any, cast

from runtimes.base.errors import RuntimeFailure, Unschedulable
from runtimes.drivers.contract import Runtime
from runtimes.drivers.streams import guest_text

# The outer bounds. A driver that knows how much it has to move gives up sooner.
SECONDS = {
    "create": 3600,
    "start": 900,
    "restore": 900,
    "snapshot": 900,
    "check_snapshot": 900,
    "copy_output": 3600,
    "flush": 600,
    "resize": 120,
    "stop": 300,
    "destroy": 600,
    **dict.fromkeys(("copy_volume", "seal_checkpoint", "replace_volume", "erase_checkpoint"), 900),
    "checkpoint_bytes": 120,
    # The Kubernetes driver waits out half an hour without its cluster.
    "connect": 2400,
    **dict.fromkeys(("inspect", "freeze", "thaw", "proceed", "stored_bytes", "set_cpu_weight"), 120),
}
SLOW_SECONDS = 15
# These come every second.
_QUIET = ("inspect", "freeze", "thaw", "stored_bytes", "checkpoint_bytes", "set_cpu_weight")

log = logging.getLogger(__name__)


class _WithDeadlines:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name) if name in SECONDS else getattr(self._runtime, name)

    async def _call(self, name: str, session: str, *arguments: Any, **options: Any) -> Any:
        subject, began = f"Session {session}: {self._runtime.name} {name}", time.monotonic()
        loop, deadline = asyncio.get_running_loop(), asyncio.timeout(SECONDS[name])
        slow = loop.call_later(SLOW_SECONDS, log.warning, "%s has taken %d s so far", subject, SLOW_SECONDS)
        try:
            async with deadline:
                outcome = await getattr(self._runtime, name)(session, *arguments, **options)
        except Unschedulable:
            raise
        except Exception as error:
            cause = f"It did not finish in {SECONDS[name]} s." if deadline.expired() else guest_text(error)
            expected = isinstance(error, RuntimeFailure | OSError)
            log.warning("%s failed: %s", subject, cause, exc_info=not expected)
            # Its caller tells a fence that failed from a copy that did.
            if isinstance(error, RuntimeFailure) or (name == "copy_output" and not deadline.expired()):
                raise
            raise RuntimeFailure(cause) from error
        finally:
            slow.cancel()
        level = logging.DEBUG if name in _QUIET else logging.INFO
        log.log(level, "%s took %.0f ms", subject, (time.monotonic() - began) * 1000)
        return outcome


def with_deadlines(runtime: Runtime) -> Runtime:
    return cast(Runtime, _WithDeadlines(runtime))
