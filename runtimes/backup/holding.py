"""Quiescing sessions through the node, if it runs, and knowing whose memory cannot be copied."""

import os
import re
from collections.abc import Iterator

from runtimes.base.layout import Layout
from runtimes.protocol.client import Call
from runtimes.protocol.node import CopyNow, Held, HoldSessions, NextSession
from runtimes.protocol.records import LIVE_PHASES, Record
from runtimes.storage.snapshots import Snapshot

SESSION_NAME = re.compile(r"[0-9a-f]{32}")
LEFT_RUNNING = "It was left running when the node stopped."


HoldCall = Call[HoldSessions | NextSession, Held | CopyNow | None]


class SessionHold:
    """Without a `call`, the caller keeps any node from starting."""

    def __init__(self, layout: Layout, call: HoldCall | None) -> None:
        self._folder, self._call = layout.node / "sessions", call
        self.records: dict[str, Record | None] = {}
        # The sessions that may still have a sandbox, and why it could not be saved.
        self.without_memory: dict[str, str] = {}
        self._held: set[str] = set()

    def hold_new(self) -> None:
        """Hold each session that is not held yet."""
        names = os.listdir(self._folder) if self._folder.exists() else []
        new = {name: self._record(name) for name in names if name not in self.records}
        new = {name: record for name, record in new.items() if SESSION_NAME.fullmatch(name)}
        # No node can wake one whose record it cannot read, so that is copied as it lies.
        readable = {name: record for name, record in new.items() if record}
        if self._call:
            self._call.send(HoldSessions(list(readable)))
            held = self._call.receive()
            assert isinstance(held, Held)
            unsaved = held.without_memory
            self._held.update(readable)
            # One that was starting has its origin only now.
            new |= {name: self._record(name) for name in readable}
        else:
            unsaved = {name: LEFT_RUNNING for name, record in readable.items() if record.phase in LIVE_PHASES}
        self.records |= new
        for name, why in unsaved.items():
            # One that is being deleted has nothing to lose.
            if (
                (record := new[name])
                and record.phase != "stopping"
                and not Snapshot(self._folder / name).valid
            ):
                self.without_memory[name] = why

    def one_by_one(self) -> Iterator[str]:
        """Each is released when the next is asked for. It fails if the node has lost its hold meanwhile."""
        while self._call:
            self._call.send(NextSession())
            if not isinstance(ready := self._call.receive(), CopyNow):
                break
            yield ready.session
        yield from sorted(self.records.keys() - self._held)

    def _record(self, name: str) -> Record | None:
        try:
            return Record.load(self._folder / name)
        except (ValueError, NotADirectoryError):
            return None
