"""CPU, memory and disk usage. The engine is slow, so each call returns the last sample and refreshes it."""

import asyncio
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from runtimes.base.errors import RuntimeFailure
from runtimes.drivers.docker import containers
from runtimes.drivers.docker.engine import TRANSFER_SECONDS, Engine, Json

# A sample holds its thread until the engine's next round, which comes once a second.
SAMPLERS = 64
# Measuring walks every volume in the engine, so it gets at most a twentieth of the time.
DISK_SECONDS, DISK_INTERVAL_FACTOR, FIRST_DISK_WAIT_SECONDS = 30, 20, 2


@dataclass
class Sample:
    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    request: Future[None] | None = None
    # An answer that comes later is dropped, so that a frozen sandbox's figures do not change.
    frozen: bool = False


class Usage:
    def __init__(self, engine: Engine, installation: str) -> None:
        self._engine, self._installation = engine, installation
        self._threads = ThreadPoolExecutor(SAMPLERS, "docker-usage")
        self._samples: dict[str, Sample] = {}
        self._stored: Counter[str] = Counter()
        self._measuring: Future[None] | None = None
        self._measure_at = 0.0

    def of(self, container: str, *, frozen: bool) -> Sample:
        sample = self._samples.setdefault(container, Sample())
        sample.frozen = frozen
        if not frozen and (sample.request is None or sample.request.done()):
            sample.request = self._threads.submit(self._sample, container, sample)
        return sample

    def forget(self, container: str) -> None:
        self._samples.pop(container, None)

    def _sample(self, container: str, sample: Sample) -> None:
        with suppress(RuntimeFailure, KeyError), self._engine.translating_errors():
            path, once = f"/containers/{container}/stats", {"stream": "0", "one-shot": "1"}
            stats = self._engine.request("GET", path, 5, params=once).json()
            memory = stats["memory_stats"]
            cache = memory["stats"].get("total_inactive_file", memory["stats"].get("inactive_file", 0))
            if not sample.frozen:
                sample.cpu_seconds = stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9
                sample.memory_bytes = max(0, memory["usage"] - cache)

    async def stored_bytes(self, session: str) -> int:
        if time.monotonic() >= self._measure_at and (self._measuring is None or self._measuring.done()):
            first, self._measuring = self._measuring is None, self._threads.submit(self._measure)
            if first:
                await asyncio.wait([asyncio.wrap_future(self._measuring)], timeout=FIRST_DISK_WAIT_SECONDS)
        return self._stored[session]

    def _measure(self) -> None:
        began, stored = time.monotonic(), Counter[str]()
        with suppress(RuntimeFailure), self._engine.translating_errors():
            for volume in self._volumes():
                labels = volume["Labels"] or {}
                if labels.get(containers.INSTALLATION) == self._installation:
                    stored[labels.get(containers.SESSION, "")] += max(0, volume["UsageData"]["Size"])
            self._stored = stored
        self._measure_at = time.monotonic() + max(
            DISK_SECONDS, (time.monotonic() - began) * DISK_INTERVAL_FACTOR
        )

    def _volumes(self) -> list[Json]:
        params = {"type": "volume", "verbose": "1"}
        usage = self._engine.request("GET", "/system/df", TRANSFER_SECONDS, params=params).json()
        # From API 1.52 the list has moved, is sent only when verbose, and is left out when empty.
        return usage.get("VolumeUsage", {}).get("Items") or usage.get("Volumes") or []
