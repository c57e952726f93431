"""Whether a running sandbox is at work. A quiet one is frozen; one whose agent is silent has failed."""

import asyncio
import time
from collections.abc import Callable, Iterable

from runtimes.contract import Runtime
from runtimes.node.link import Link
from runtimes.node.signals import first_of, in_background
from runtimes.node.tuning import Tuning

TICK_SECONDS = 1.0
# A reason is shown for this long after it last held.
RECENT_SECONDS = 3.0
# Of one core. An idle gVisor sandbox uses about a quarter of this.
CPU_FLOOR = 0.15
# A frozen sandbox runs for this long on each tick, so that its timers fire.
PEEK_SECONDS, PEEK_BUSY = 0.04, 0.5
# An agent that competes with hundreds of busy processes for its CPU quota is slow, not dead.
BUSY_PATIENCE = 10


class Activity:
    def __init__(
        self,
        session: str,
        runtime: Runtime,
        link: Link,
        tuning: Tuning,
        *,
        ongoing: Callable[[], Iterable[str]],
        on_failure: Callable[[str | None], None],
    ) -> None:
        """`ongoing` gives the reasons to be awake that last, such as a command that runs."""
        self._session, self._runtime, self._link, self._tuning = session, runtime, link, tuning
        self._ongoing, self._on_failure = ongoing, on_failure
        self._seen: dict[str, float] = {}
        self._last = time.monotonic()
        self._freezer = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None
        self._cpu_sample: tuple[float, float] | None = None
        self.frozen = False

    @property
    def quiet_seconds(self) -> float:
        return 0.0 if any(self._ongoing()) else time.monotonic() - self._last

    @property
    def reasons(self) -> list[str]:
        recent = {reason for reason, at in self._seen.items() if time.monotonic() - at < RECENT_SECONDS}
        return sorted(recent.union(self._ongoing()))

    def touch(self, reason: str | None = None) -> None:
        self._last = time.monotonic()
        if reason:
            self._seen[reason] = self._last
        if self.frozen:
            in_background(self.thaw())

    async def thaw(self) -> None:
        async with self._freezer:
            if self.frozen:
                self.frozen = False
                await self._runtime.thaw(self._session)

    def start(self) -> None:
        self._cpu_sample = None
        self._watching = in_background(first_of(self._watch(), self._watch_memory()))

    async def stop(self) -> None:
        """After this nothing freezes or thaws the sandbox unasked."""
        async with self._freezer:
            if self._watching:
                self._watching.cancel()
            self._watching = None
            self.frozen = False

    async def _watch(self) -> None:
        was_runnable = False
        await self._cpu_share()
        while not self._link.closed:
            await asyncio.sleep(TICK_SECONDS)
            if any(self._ongoing()):
                self.touch()
            if self.frozen:
                await self._peek()
                continue
            if await self._cpu_share() > CPU_FLOOR:
                self.touch("cpu")
            runnable = await self._ask_agent()
            # On a crowded host, a busy job may get less CPU than the floor.
            if runnable and was_runnable:
                self.touch("cpu")
            was_runnable = runnable
            if not runnable:
                await self._freeze_if_quiet()

    async def _watch_memory(self) -> None:
        # The host's OOM killer takes just one of a sandbox's processes, which leaves the rest hanging.
        while not (await self._runtime.inspect(self._session)).out_of_memory:
            await asyncio.sleep(TICK_SECONDS)
        self._on_failure(None)

    async def _ask_agent(self) -> bool:
        """Check that the agent answers, and return whether a process is waiting for the CPU."""
        for _ in range(BUSY_PATIENCE):
            answer = await self._link.ping(self._tuning.agent_seconds, busy=self.quiet_seconds > TICK_SECONDS)
            if answer is not None or self._link.closed:
                return bool(answer and answer.get("busy"))
            if await self._cpu_share() < CPU_FLOOR:
                break
            self.touch("cpu")
        self._on_failure("it stopped answering")
        return False

    async def _peek(self) -> None:
        await self._cpu_share()
        await self.thaw()
        await asyncio.sleep(PEEK_SECONDS)
        if await self._cpu_share() < PEEK_BUSY:
            await self._freeze_if_quiet()

    async def _freeze_if_quiet(self) -> None:
        async with self._freezer:
            if self.quiet_seconds >= self._tuning.freeze_seconds and self._watching and not self._link.closed:
                self.frozen = True
                await self._runtime.freeze(self._session)

    async def _cpu_share(self) -> float:
        """The share of one core used since the last call."""
        used, now = (await self._runtime.inspect(self._session)).cpu_seconds, time.monotonic()
        before, self._cpu_sample = self._cpu_sample, (used, now)
        return (used - before[0]) / max(now - before[1], 1e-3) if before else 0.0
