"""Following a command's output: through suspensions, and from one node to the next."""

from functools import partial
from typing import Self

from console.common import moves, streaming, threads
from runtimes.protocol.commands import Chunk, OutputName, Stalled
from runtimes.protocol.events import CommandOutcome
from sessions.core.errors import Unavailable
from sessions.models import Command
from sessions.nodes.node import require_not_stranded
from sessions.work import commands, waking


class Following:
    """`call` began at `offsets`. With a `waiter`, the session is woken whenever the node asks."""

    def __init__(
        self,
        command: Command,
        call: commands.OutputCall,
        offsets: dict[OutputName, int],
        check: streaming.Check,
        waiter: waking.Waiter | None,
    ) -> None:
        self._command, self._call, self._offsets = command, call, dict(offsets)
        self._check_access, self._waiter = check, waiter

    async def __aenter__(self) -> Self:
        self._relay = streaming.Guarded(await self._call.to_async(), self._check)
        return self

    async def __aexit__(self, *failure: object) -> None:
        self._relay.close()

    def _check(self) -> None:
        self._check_access()
        # A node that is cut off does not hang up.
        require_not_stranded(self._command.session)

    async def receive(self) -> Chunk | CommandOutcome:
        """The next run of bytes, or the outcome."""
        while True:
            try:
                message = await self._relay.receive()
            except Unavailable:
                if await self._follow_move():
                    continue
                raise
            if isinstance(message, Chunk):
                self._offsets[message.stream] = message.offset + len(message.data)
            if not isinstance(message, Stalled):
                return message
            if not await self._follow_move() and self._waiter:
                # No time in the queue: the stream must say why it stands still.
                await threads.in_own_thread(
                    partial(waking.wake_for, self._command, self._waiter, queue_seconds=0)
                )

    async def _follow_move(self) -> bool:
        if not await moves.wait_for_arrival(self._command.session):
            return False
        reopen = partial(commands.follow_output, self._command, self._offsets, report_stalls=True)
        if (call := await threads.in_own_thread(reopen)) is None:
            raise Unavailable(
                "interrupted", "The session has moved, and its node lacks the output. Ask again."
            )
        peer = await call.to_async()
        self._relay.close()
        self._relay = streaming.Guarded(peer, self._check)
        return True
