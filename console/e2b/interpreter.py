"""The code interpreter. A context is a kernel, and a reply to `/execute` is a line of JSON for each event."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse

from console.api.command_output import Following
from console.common import streaming, threads
from console.e2b.callers import DEFAULT_CWD, Caller, SandboxGone, lifetime_of
from console.e2b.connect import KEEPALIVE_SECONDS
from console.e2b.schemas import Schema, parse, unsupported
from runtimes.protocol.commands import Chunk, OutputName
from runtimes.protocol.events import CommandOutcome
from runtimes.terminal.safe_text import SafeText
from sessions.core import access, slots
from sessions.core.actors import Actor
from sessions.core.errors import NotFound, Refusal
from sessions.formats.results import Error, Result
from sessions.lifecycle import lifetimes
from sessions.models import Command, Session
from sessions.people import tokens
from sessions.work import commands, executions, kernels

PORT = "49999"
LANGUAGE = "python"


class InLanguage(Schema):
    language: str | None = None

    def require_python(self) -> None:
        if (self.language or LANGUAGE).strip().lower() != LANGUAGE:
            raise unsupported(f"code in {self.language!r:.100}, only in Python")


class Execute(InLanguage):
    code: str
    context_id: str | None = None
    env_vars: dict[str, str] | None = None


class NewContext(InLanguage):
    cwd: str | None = None


def _line(kind: str, **fields: Any) -> str:
    return json.dumps({"type": kind, **fields}) + "\n"


def _text(stream: str, text: str) -> str:
    return _line(stream, text=text, timestamp=time.time_ns()) if text else ""


def _error(error: Error) -> str:
    return _line("error", name=error.name, value=error.value, traceback=error.traceback)


class Events:
    def __init__(self, command: Command) -> None:
        self._command = command
        self.offsets: dict[OutputName, int] = {"stdout": 0, "stderr": 0, "records": 0}
        self._texts = {"stdout": SafeText(), "stderr": SafeText()}
        self._renderer = executions.renderer_for(command.session)

    async def output(self, chunk: Chunk) -> str:
        gap = chunk.offset - self.offsets[chunk.stream]
        self.offsets[chunk.stream] = chunk.offset + len(chunk.data)
        if chunk.stream == "records":
            return await threads.in_own_thread(lambda: "".join(self._records(b"\n" * bool(gap) + chunk.data)))
        lost = f"\n[{gap} bytes of {chunk.stream} were not read in time, and are lost]\n" if gap else ""
        return _text("stderr", lost) + _text(chunk.stream, self._texts[chunk.stream].feed(chunk.data))

    def _records(self, data: bytes) -> Iterator[str]:
        for item in self._renderer.feed(data):
            if isinstance(item, Result):
                (shown,) = executions.permitted(self._command.session, [item])
                yield _line(
                    "result", text=shown.text, html=shown.html, png=shown.png, is_main_result=shown.main
                )
            else:
                yield _error(item)

    def end(self, outcome: CommandOutcome) -> Iterator[str]:
        rendered = self._renderer.finish()
        for stream, text in self._texts.items():
            yield _text(stream, text.finish())
        # The SDK has no other place for these.
        for notice in executions.notices_of(self._command, rendered):
            if notice["kind"] == "kernel_reset":
                yield _text("stderr", f"[{notice['detail']}]\n")
        if rendered.incomplete:
            yield _text("stderr", "[Some results were left out, since they were too many or too large]\n")
        if not (rendered.ended or rendered.error):
            cause = outcome.reason or outcome.state
            yield _error(Error("UnexpectedEndOfExecution", f"The execution did not finish ({cause}).", ""))
        if rendered.execution_count:
            yield _line("number_of_executions", execution_count=rendered.execution_count)


async def _follow(caller: Caller, command: Command) -> AsyncIterator[str]:
    events, check = Events(command), caller.still_allowed()

    def waiter() -> Actor:
        check()
        return caller.actor

    try:
        following = partial(commands.follow_output, command, dict(events.offsets), report_stalls=True)
        if (call := await threads.in_own_thread(following)) is None:
            raise streaming.StreamAborted
        async with Following(command, call, events.offsets, check, waiter) as output:
            while True:
                # A task of its own: a timeout in the middle of a message would lose its first half.
                receiving = asyncio.create_task(output.receive())
                try:
                    while not (await asyncio.wait([receiving], timeout=KEEPALIVE_SECONDS))[0]:
                        yield _line("keepalive")
                finally:
                    receiving.cancel()
                if isinstance(message := receiving.result(), CommandOutcome):
                    break
                yield await events.output(message)
        await threads.in_thread(check)
        yield "".join(events.end(message))
    except SandboxGone:
        # The SDK asks whether the sandbox still runs when its connection breaks.
        raise streaming.StreamAborted from None
    except Refusal as refusal:
        yield _error(Error(refusal.code, refusal.detail, ""))


def _interrupt(caller: Caller, command: Command) -> None:
    with suppress(Refusal):
        # Or a stream that ended because of a pause would resume the sandbox.
        caller.still_allowed()()
        commands.cancel_command(command, actor=caller.actor, wait_seconds=0)


def execute(request: HttpRequest) -> StreamingHttpResponse:
    caller, body = Caller.of(request, PORT), parse(Execute, request.body)
    body.require_python()
    session, kernel = _awake(caller), body.context_id or kernels.DEFAULT
    if kernel != kernels.DEFAULT and kernel not in kernels.list_kernels(session, actor=caller.actor):
        raise access.not_found("context")
    command = executions.run_execution(
        session,
        actor=caller.actor,
        code=body.code,
        kernel=kernel,
        env=body.env_vars,
        cwd=_directory(caller, None),
        wait_seconds=0,
    ).command
    # The SDK's timeout is never sent. It hangs up instead.
    if slot := slots.current.get():
        slot.on_abandoned(partial(threads.in_background, partial(_interrupt, caller, command)))
    return StreamingHttpResponse(
        _follow(caller, command), content_type="application/x-ndjson", headers={"X-Accel-Buffering": "no"}
    )


def _awake(caller: Caller) -> Session:
    lifetimes.wake(session := caller.session(), actor=caller.actor)
    return session


def _directory(caller: Caller, cwd: str | None) -> str:
    return caller.path(cwd or caller.lifetime.session.env.get(DEFAULT_CWD, "~"))


def _manager_of_contexts(request: HttpRequest) -> Caller:
    """The SDK sends these calls without the sandbox's access token."""
    secret, sandbox_id = (
        request.headers.get(name, "") for name in ("E2B-Traffic-Access-Token", "E2b-Sandbox-Id")
    )
    actor = vars(request)["auth"] = tokens.count_request(
        tokens.authenticate_traffic_token(secret, sandbox_id)
    )
    return Caller(actor, lifetime_of(actor, sandbox_id), "user", "")


def _context(name: str, cwd: str) -> dict[str, str]:
    return {"id": name, "language": LANGUAGE, "cwd": cwd}


def create_context(request: HttpRequest) -> JsonResponse:
    caller, body = _manager_of_contexts(request), parse(NewContext, request.body)
    body.require_python()
    name, cwd = str(uuid.uuid4()), _directory(caller, body.cwd)
    kernels.create_kernel(_awake(caller), name, cwd, actor=caller.actor)
    return JsonResponse(_context(name, cwd))


def list_contexts(request: HttpRequest) -> JsonResponse:
    caller = _manager_of_contexts(request)
    found = kernels.list_kernels(_awake(caller), actor=caller.actor)
    found = {kernels.DEFAULT: _directory(caller, None)} | found
    return JsonResponse([_context(*each) for each in found.items()], safe=False)


def _end_context(end: Callable[..., None], request: HttpRequest, name: str) -> HttpResponse:
    caller = _manager_of_contexts(request)
    try:
        end(_awake(caller), name, actor=caller.actor)
    except NotFound:
        # The default context is listed even before its kernel has started.
        if name != kernels.DEFAULT:
            raise
    return HttpResponse(status=204)


restart_context = partial(_end_context, kernels.restart_kernel)
remove_context = partial(_end_context, kernels.delete_kernel)
