"""Whether a running sandbox is active. An idle one is frozen; one whose agent is silent has failed."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from runtimes.base.errors import RuntimeFailure
from runtimes.base.node_settings import NodeSettings
from runtimes.base.waiting import Changes, first_of, in_background
from runtimes.drivers.contract import Inspection, Runtime
from runtimes.drivers.link import Link
from runtimes.drivers.streams import GuestMessage
from runtimes.protocol.node import Sizes

TICK_SECONDS = 1.0
# A reason is shown for this long after it last held.
RECENT_SECONDS = 3.0
# Of one core. An idle gVisor sandbox uses about a quarter of this.
CPU_FLOOR = 0.15
# Below this share, a sandbox that is never frozen is not asked what it does, since asking costs more.
IDLE_SHARE = 0.02
# A frozen sandbox runs for this long on each tick, so that its timers fire.
BRIEF_THAW_SECONDS = 0.04
# One with only shells in it has hardly ever a timer, and is left frozen for this long.
DORMANT_SECONDS = 60
# An agent that competes with hundreds of busy processes for its CPU quota is slow, not dead.
BUSY_PING_ATTEMPTS = 10
SAMPLE_SECONDS, SAMPLES_KEPT = 5, 180


class Activity:
    def __init__(
        self,
        session: str,
        runtime: Runtime,
        link: Link,
        settings: NodeSettings,
        *,
        awake_reasons: Callable[[], Iterable[str]],
        on_failure: Callable[[str | None], None],
    ) -> None:
        """`awake_reasons` gives the reasons to be awake that last, such as a command that runs."""
        self._session, self._runtime, self._link, self._settings = session, runtime, link, settings
        self._awake_reasons, self._on_failure = awake_reasons, on_failure
        self._seen: dict[str, float] = {}
        self._last = time.monotonic()
        self._freezer = asyncio.Lock()
        self._measuring = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None
        self._cpu_sample: tuple[float, float] | None = None
        self._blocked = False
        self.parked = False
        self._freezes_when_idle = True
        self._freezes = 0
        self._only_shells = False
        self._thaws = Changes()
        self.memory_bytes = 0
        self.cpu_seconds = 0.0
        # Its use of the CPU in the last tick, and its weight once it has been given one.
        self.cores = 0.0
        self.cpu_weight: float | None = None
        # What it had stored when it was last measured, if that cannot have changed since.
        self.sizes: Sizes | None = None
        self.frozen = False
        # The time, the CPU seconds used so far, and the memory.
        self.samples: deque[tuple[float, float, int]] = deque(maxlen=SAMPLES_KEPT)

    @property
    def quiet_seconds(self) -> float:
        return 0.0 if any(self._awake_reasons()) else time.monotonic() - self._last

    @property
    def writes_nothing(self) -> bool:
        """On this machine, until `sizes` is cleared."""
        return self.frozen

    @property
    def reasons(self) -> list[str]:
        recent = {reason for reason, at in self._seen.items() if time.monotonic() - at < RECENT_SECONDS}
        return sorted(recent.union(self._awake_reasons()))

    def touch(self, reason: str | None = None) -> None:
        self._last = time.monotonic()
        if reason:
            self._seen[reason] = self._last
        if self.frozen and not self._must_stay_frozen:
            in_background(self.thaw())

    @property
    def _must_stay_frozen(self) -> bool:
        return self._blocked or self.parked

    def park(self, parked: bool) -> None:
        self.parked = parked
        in_background(self._freeze_if_quiet() if parked else self.thaw())

    def block(self, blocked: bool) -> None:
        """A sandbox with no lease is frozen, and nothing wakes it."""
        if blocked != self._blocked:
            self._blocked = blocked
            in_background(self._freeze_if_quiet() if blocked else self.thaw())

    async def is_idle(self, seconds: float) -> bool:
        """The last check before a suspension. A job that began since the last tick counts too."""
        async with self._measuring:
            if self.quiet_seconds >= seconds and not self.frozen and await self._poll_agent():
                await asyncio.sleep(BRIEF_THAW_SECONDS)
                if await self._poll_agent():
                    self.touch("cpu")
        return self.quiet_seconds >= seconds

    @asynccontextmanager
    async def uncounted(self) -> AsyncIterator[None]:
        """For a program of the node's own. The sandbox is thawed if it may be, and its CPU use is ignored."""
        async with self._measuring:
            await self.thaw()
            before = (await self.inspect()).cpu_seconds
            try:
                yield
            finally:
                if self._watching and (sample := self._cpu_sample):
                    self._cpu_sample = sample[0] + (await self.inspect()).cpu_seconds - before, sample[1]

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """For work that freezes the sandbox. It goes on afterwards only if it ran before, and still may."""
        async with self._freezer:
            was_frozen, self.frozen = self.frozen, True
            self._freezes += 1
            try:
                yield
            finally:
                thawing = None if was_frozen else in_background(self.thaw())
        if thawing:
            await thawing

    async def inspect(self) -> Inspection:
        return await self._runtime.inspect(self._session)

    async def thaw(self) -> None:
        async with self._freezer:
            if self.frozen and not self._must_stay_frozen:
                self.frozen, self.sizes = False, None
                await self._run_freezer_call(self._runtime.thaw(self._session))
                self._thaws.notify()

    def start(self) -> None:
        self._cpu_sample = None
        self._watching = in_background(first_of(self._watch(), self._watch_health()))
        if self._must_stay_frozen:
            in_background(self._freeze_if_quiet())

    async def stop(self) -> None:
        """After this nothing freezes or thaws the sandbox unasked."""
        async with self._freezer:
            if self._watching:
                self._watching.cancel()
            self._watching = None
            self.frozen, self.sizes = False, None

    async def _watch(self) -> None:
        was_runnable, asked_at = False, 0.0
        await self._cpu_share()
        while not self._link.closed:
            await self._next_tick()
            async with self._measuring:
                if any(self._awake_reasons()):
                    self.touch()
                share = await self._cpu_share()
                if self._must_stay_frozen:
                    continue
                idle = share < IDLE_SHARE and self.quiet_seconds >= self._settings.freeze_seconds
                if idle and not self._freezes_when_idle and time.monotonic() - asked_at < DORMANT_SECONDS:
                    continue
                asked_at = time.monotonic()
                if self.frozen:
                    await self.thaw()
                    await asyncio.sleep(BRIEF_THAW_SECONDS)
                elif share > CPU_FLOOR:
                    self.touch("cpu")
                runnable = await self._poll_agent()
                # On a crowded host a busy job may get less than the floor, and must not be frozen for that.
                if runnable and was_runnable:
                    self.touch("cpu")
                was_runnable = runnable
                if not runnable:
                    await self._freeze_if_quiet()

    async def _watch_health(self) -> None:
        before: tuple[float, float] | None = None
        # The host's OOM killer takes just one of a sandbox's processes, which can leave the rest hanging.
        while not ((seen := await self.inspect()).out_of_memory or seen.disk_failed):
            if not self.samples or time.time() - self.samples[-1][0] >= SAMPLE_SECONDS:
                self.samples.append((time.time(), seen.cpu_seconds, seen.memory_bytes))
            self.cpu_seconds = max(self.cpu_seconds, seen.cpu_seconds)
            self.memory_bytes, now = seen.memory_bytes, time.monotonic()
            self.cores = max(0, seen.cpu_seconds - before[0]) / (now - before[1]) if before else 0
            before = seen.cpu_seconds, now
            await self._next_tick()
        self._on_failure(None)

    async def _next_tick(self) -> None:
        if self.frozen and self._only_shells:
            await self._thaws.until(lambda: not self.frozen, DORMANT_SECONDS)
        await asyncio.sleep(TICK_SECONDS)

    async def _ping(self) -> GuestMessage | None:
        return await self._link.ping(self._settings.agent_seconds, busy=not any(self._awake_reasons()))

    async def _poll_agent(self) -> bool:
        """Check that the agent answers, and return whether a process is waiting for the CPU."""
        freezes = self._freezes
        for _ in range(BUSY_PING_ATTEMPTS):
            answer = await self._ping()
            if answer is not None or self._link.closed or self._freezes != freezes:
                self._only_shells = bool(answer and answer.get("only_shells"))
                return bool(answer and answer.get("busy"))
            # With a small weight on a crowded host, even a busy sandbox gets little.
            if await self._cpu_share() < CPU_FLOOR * min(1, self.cpu_weight or 1):
                break
            self.touch("cpu")
        self._on_failure("it stopped answering")
        return False

    async def _freeze_if_quiet(self) -> None:
        async with self._freezer:
            idle = self._freezes_when_idle and self.quiet_seconds >= self._settings.freeze_seconds
            if (idle or self._must_stay_frozen) and self._watching and not self._link.closed:
                self.frozen = True
                self._freezes += 1
                await self._run_freezer_call(self._runtime.freeze(self._session))

    async def _run_freezer_call(self, call: Awaitable[None]) -> None:
        try:
            await call
        except RuntimeFailure:
            # One with no lease must not run on. For any other, the agent's silence will tell.
            if self._blocked:
                self._on_failure("it could not be frozen")

    async def _cpu_share(self) -> float:
        """The share of one core used since the last call."""
        seen, now = await self.inspect(), time.monotonic()
        used, self._freezes_when_idle = seen.cpu_seconds, seen.freezes_when_idle
        before, self._cpu_sample = self._cpu_sample, (used, now)
        return (used - before[0]) / max(now - before[1], 1e-3) if before else 0.0
