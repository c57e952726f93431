"""A command's output as server-sent events. An event's id is the offsets of stdout and stderr after it."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from django.conf import settings
from django.http import HttpRequest, StreamingHttpResponse

from console.api.command_output import Following
from console.common import problems, revocation, streaming
from runtimes.protocol.commands import OutputName
from runtimes.protocol.events import CommandOutcome
from runtimes.terminal.safe_text import SafeText
from sessions.core.access import Can
from sessions.core.errors import Invalid, Refusal, Unavailable
from sessions.models import Command
from sessions.work import commands

HEARTBEAT_SECONDS = 10


class Events:
    def __init__(self, last_id: str) -> None:
        if not (found := re.fullmatch(r"([0-9]{1,16})-([0-9]{1,16})", last_id)):
            raise Invalid("Last-Event-ID", "Pass the id of an earlier event, unchanged.")
        self.offsets: dict[OutputName, int] = {"stdout": int(found[1]), "stderr": int(found[2])}
        self._texts = {stream: SafeText() for stream in self.offsets}

    def event(self, name: str, **data: Any) -> str:
        # Half a character is not yet sent, so a client that resumes must be given its bytes again.
        event_id = "-".join(str(self.offsets[stream] - text.held) for stream, text in self._texts.items())
        return f"id: {event_id}\nevent: {name}\ndata: {json.dumps(data)}\n\n"

    def output(self, stream: OutputName, offset: int, data: bytes) -> Iterator[str]:
        if (start := self.offsets[stream]) < offset:
            yield from self._flush(stream)
            self.offsets[stream] = offset
            yield self.event("gap", stream=stream, offset=start, bytes=offset - start)
        self.offsets[stream] += len(data)
        if text := self._texts[stream].feed(data):
            yield self.event(stream, text=text)

    def end(self, outcome: CommandOutcome | Command) -> Iterator[str]:
        for stream in self.offsets:
            yield from self._flush(stream)
        fields = {name: getattr(outcome, name) for name in ("state", "exit_code", "duration_ms", "notices")}
        yield self.event("end", **fields, reason=outcome.reason or None)

    def error(self, refusal: Refusal) -> str:
        return self.event(
            "error", code=refusal.code, detail=refusal.detail, status=problems.status_of(refusal)
        )

    def _flush(self, stream: OutputName) -> Iterator[str]:
        if text := self._texts[stream].finish():
            yield self.event(stream, text=text)


async def _follow(events: Events, following: Following) -> AsyncIterator[str]:
    yield ": open\n\n"
    async with following:
        while True:
            # A task of its own: a timeout in the middle of a message would lose its first half.
            receiving = asyncio.create_task(following.receive())
            try:
                while not (await asyncio.wait([receiving], timeout=HEARTBEAT_SECONDS))[0]:
                    yield ": heartbeat\n\n"
                if isinstance(message := receiving.result(), CommandOutcome):
                    yield "".join(events.end(message))
                    return
                yield "".join(events.output(message.stream, message.offset, message.data))
            except Refusal as refusal:
                yield events.error(refusal)
                return
            finally:
                receiving.cancel()


async def _without_output(events: Events, command: Command) -> AsyncIterator[str]:
    if command.state in Command.UNFINISHED:
        yield events.error(Unavailable("not_started", "The command has not started yet. Try again."))
        return
    for stream in events.offsets:
        yield "".join(events.output(stream, getattr(command, f"{stream}_bytes"), b""))
    yield "".join(events.end(command))


def respond(request: HttpRequest, command: Command, *, wake: bool) -> StreamingHttpResponse:
    events = Events(request.headers.get("Last-Event-ID") or "0-0")
    # Even one that wakes nothing must hear of a stall, since the session may have moved.
    if call := commands.follow_output(command, events.offsets, report_stalls=wake or settings.HAS_BUCKET):
        check = streaming.still_allowed(request, command.session, Can.WATCH)
        waiter = revocation.identify(request) if wake else None
        body = _follow(events, Following(command, call, events.offsets, check, waiter))
    else:
        body = _without_output(events, command)
    # nginx would otherwise hold events back until its buffer is full.
    return StreamingHttpResponse(body, content_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
