"""Keeping a set of processes running."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from console.common.children import Process
from runtimes.base.tools import SetupError

FIRST_DELAY_SECONDS = 0.2
LONGEST_DELAY_SECONDS = 10.0
# One that is killed from outside is not failing by itself, so a longer pause would only be a longer outage.
KILLED_DELAY_SECONDS = 0.4
# A process that has lived this long starts again from the shortest delay.
STABLE_SECONDS = 10.0
POLL_SECONDS = 0.05


@dataclass
class Service:
    name: str
    launch: Callable[[], Process]
    stop_seconds: float = 10.0
    process: Process | None = None
    started_at: float = 0.0
    restart_at: float = 0.0
    delay: float = 0.0

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None


class Supervisor:
    def __init__(self, services: Sequence[Service], say: Callable[[str], None]) -> None:
        self._services = list(services)
        self._say = say
        self.stop_requested = False

    def stop_on_signals(self) -> None:
        def request_stop(*_: object) -> None:
            self.stop_requested = True

        signal.signal(signal.SIGINT, request_stop)
        signal.signal(signal.SIGTERM, request_stop)
        # nohup asks for a hang-up to be ignored.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, request_stop)

    def start(self, is_ready: Callable[[], bool]) -> bool:
        """Return True once all is ready, or False if asked to stop first. An exit this early is an error."""
        for service in self._services:
            self._launch(service)
        while not self.stop_requested:
            ready = is_ready()
            for service in self._services:
                if service.process and (status := service.process.poll()) is not None:
                    raise SetupError(f"{service.name} could not start ({_describe(status)}); see above.")
            if ready:
                return True
            time.sleep(POLL_SECONDS)
        return False

    def keep_running(self) -> None:
        while not self.stop_requested:
            self.restart_exited()
            time.sleep(FIRST_DELAY_SECONDS)

    def restart_exited(self) -> None:
        """Detect exits, and restart each service whose delay has passed."""
        now = time.monotonic()
        for service in self._services:
            if service.process is None:
                if now >= service.restart_at:
                    self._launch(service)
            elif (status := service.process.poll()) is not None:
                earlier = 0.0 if now - service.started_at >= STABLE_SECONDS else service.delay
                longest = KILLED_DELAY_SECONDS if status == -signal.SIGKILL else LONGEST_DELAY_SECONDS
                service.delay = min(max(2 * earlier, FIRST_DELAY_SECONDS), longest)
                service.process, service.restart_at = None, now + service.delay
                how = f"died ({_describe(status)})" if status else "exited"
                self._say(f"{service.name} {how}; restarting it in {service.delay:g} s")

    def stop(self, *services: Service) -> None:
        """Stop these services, or all if none is named. One that misses its deadline is killed."""
        stopping = [service for service in self._services if not services or service in services]
        self._services = [service for service in self._services if service not in stopping]
        running = [(service, service.process) for service in stopping if service.process]
        for _, process in running:
            process.send_signal(signal.SIGTERM)
        asked_at = time.monotonic()
        for service, process in running:
            if not _exits_by(process, asked_at + service.stop_seconds):
                self._say(f"{service.name} did not stop within {service.stop_seconds:g} s; killing it")
                process.send_signal(signal.SIGKILL)
                _exits_by(process, time.monotonic() + service.stop_seconds)

    def _launch(self, service: Service) -> None:
        service.process = service.launch()
        service.started_at = time.monotonic()
        self._say(f"started {service.name} (pid {service.pid})")


def _exits_by(process: Process, deadline: float) -> bool:
    while process.poll() is None:
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _describe(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"exit status {status}"
