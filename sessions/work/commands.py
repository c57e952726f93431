"""Running commands, and reading what they did."""

import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Never
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.utils import timezone
from msgspec import structs

from runtimes.protocol.client import Call, Download
from runtimes.protocol.commands import (
    CancelCommand,
    Chunk,
    CommandView,
    FollowOutput,
    OutputName,
    ReadOutput,
    Stalled,
    StartCommand,
    ViewCommands,
    WriteStdin,
)
from runtimes.protocol.events import CommandOutcome
from runtimes.protocol.kernels import Cell
from runtimes.protocol.lifecycle import GetNotices
from runtimes.protocol.programs import ShellScript
from runtimes.protocol.records import Notice
from runtimes.terminal.safe_text import head_and_tail, safe_text
from sessions.core import access, audit, group_commit, slots
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, OutOfRange, Refusal
from sessions.core.fields import assign
from sessions.core.idempotency import Once, without_key
from sessions.core.lookups import Lookup
from sessions.lifecycle import operations, returning
from sessions.models import Command, Session
from sessions.nodes import node
from sessions.nodes.node import node_of
from sessions.stored import fetching
from sessions.work import programs, waits, waking
from sessions.work.command_requests import Request, checked_input

PREVIEW_BYTES = 128 * 1024
LIST_PREVIEW_BYTES = 2 * 1024
# A command that the node has not heard of by then was recorded by a process that died before sending it.
DELIVERY_TIME = timedelta(minutes=10)

OutputCall = Call[Never, Chunk | Stalled | CommandOutcome]

_COMMAND = Lookup(Command, "id")


@dataclass(frozen=True)
class View:
    """A command with its output so far, as safe text."""

    command: Command
    stdout: str
    stderr: str
    truncated: bool
    pid: int = 0
    # A wait for it ended early, since its session is asleep or frozen.
    stalled: bool = False


def run_command(
    session: Session,
    *,
    actor: Actor,
    once: Once | None = None,
    wait_seconds: float = operations.WAIT_SECONDS,
    waiter: waking.Waiter | None = None,
    **requested: Any,
) -> View:
    """Start a command and wait for a while. It takes the arguments of `Request.checked`.

    With a `waiter` the wait is that of `wait_for_command`, but a wake that is refused only ends it.
    """
    request = Request.checked(**requested)
    return run_request(session, request, actor=actor, once=once, wait_seconds=wait_seconds, waiter=waiter)


def run_request(
    session: Session,
    request: Request,
    *,
    actor: Actor,
    once: Once | None,
    wait_seconds: float,
    waiter: waking.Waiter | None,
) -> View:
    once = once or without_key(actor)
    kernel = {"kernel": request.program.kernel} if isinstance(request.program, Cell) else {}
    programs.require_allowed_user(session, request.program.user)

    def create() -> Command:
        operations.require_not_ended(session)
        made = Command.objects.create(
            session=session,
            generation=session.generation,
            actor=actor.name,
            summary=programs.summary_of(request.script),
            shell=request.program.shell if isinstance(request.program, ShellScript) else "",
            user=request.program.user,
            **kernel,
        )
        audit.record(
            "command_started",
            session,
            actor=actor,
            command=str(made.id),
            text=made.summary,
            user=made.user,
            **kernel,
        )
        return made

    row, new = group_commit.atomically(partial(once.make_in_transaction, Command, create))
    row.session = session
    # A repeat sends it again only if the first try never reached the node.
    if not new and (row.state not in Command.UNFINISHED or _node_views(session, [row], 0, 0)):
        deadline = time.monotonic() + wait_seconds
        return _wait_on(
            view_command(row, wait_seconds=wait_seconds, until_stalled=bool(waiter)), waiter, deadline
        )
    deadline = 0.0

    def ask_node() -> CommandView | None:
        nonlocal deadline
        # It was cancelled while its session woke, or waited in the queue.
        if (stored := _COMMAND.find(row.pk)) and stored.state == Command.State.CANCELLING:
            record_outcome(row, CommandOutcome(row.id, "cancelled"))
            return None
        deadline = time.monotonic() + wait_seconds
        start = StartCommand(
            session.id,
            generation=session.generation,
            command=row.id,
            program=request.program,
            stdin=request.stdin,
            timeout_seconds=request.timeout_seconds,
            about=request.about,
            wait_seconds=wait_seconds,
            preview_bytes=PREVIEW_BYTES,
            until_stalled=bool(waiter),
        )
        return waits.call(node_of(session), start, wait_seconds)

    found = programs.start(row, ask_node, actor=actor, once=once, queue_seconds=wait_seconds)
    return _wait_on(_view(row, found), waiter, deadline)


def _wait_on(view: View, waiter: waking.Waiter | None, deadline: float) -> View:
    # An error in place of the command would hide its id, and look as if it had not started.
    with suppress(Refusal):
        if waiter:
            return _wake_until_finished(view, waiter, deadline)
    return view


def wait_for_command(command: Command, *, waiter: waking.Waiter, wait_seconds: float) -> View:
    """Wait for its end, waking its session whenever that sleeps. With no time to wait, it wakes nothing."""
    deadline = time.monotonic() + wait_seconds
    view = view_command(command, wait_seconds=wait_seconds, until_stalled=True)
    return _wake_until_finished(view, waiter, deadline)


def _wake_until_finished(view: View, waiter: waking.Waiter, deadline: float) -> View:
    while view.stalled:
        waking.wake_for(view.command, waiter, queue_seconds=max(0.0, deadline - time.monotonic()))
        if settings.HAS_BUCKET:
            left = deadline - time.monotonic()
            returning.wait_for_arrival(view.command.session, left, queue_seconds=left)
        left = max(0.0, deadline - time.monotonic())
        view = view_command(view.command, wait_seconds=left, until_stalled=True)
    return view


def view_command(command: Command, *, wait_seconds: float = 0, until_stalled: bool = False) -> View:
    """It wakes nothing."""
    found = _node_views(command.session, [command], wait_seconds, PREVIEW_BYTES, until_stalled)
    return _view(command, found.get(command.id))


def view_commands(session: Session, commands: list[Command]) -> list[View]:
    """For a list, so with only a little of each one's output."""
    found = _node_views(session, commands, 0, LIST_PREVIEW_BYTES)
    return [_view(command, found.get(command.id)) for command in commands]


def _node_views(
    session: Session,
    commands: list[Command],
    wait_seconds: float,
    preview_bytes: int,
    until_stalled: bool = False,
) -> dict[UUID, CommandView]:
    if not (ids := [command.id for command in commands]):
        return {}
    try:
        request = ViewCommands(session.id, ids, wait_seconds, preview_bytes, until_stalled)
        return fetching.read(session, lambda client: waits.call(client, request, wait_seconds))
    except node.NotRunning:
        return {}


def _view(command: Command, found: CommandView | None) -> View:
    if found is None:
        is_overdue = (
            command.state in Command.UNFINISHED and timezone.now() - command.created_at > DELIVERY_TIME
        )
        if is_overdue and fetching.is_known_to_node(command.session):
            record_outcome(command, CommandOutcome(command.id, "lost", reason="not_started"))
        return View(command, "", "", truncated=bool(command.stdout_bytes or command.stderr_bytes))
    record_outcome(command, outcome := found.outcome)
    texts, truncated = [], False
    for (head, tail), total in ((found.stdout, outcome.stdout_bytes), (found.stderr, outcome.stderr_bytes)):
        dropped = total - len(head) - len(tail)
        texts.append(head_and_tail(head, dropped, tail) if dropped else safe_text(head + tail))
        truncated |= dropped > 0
    return View(command, texts[0], texts[1], truncated, found.pid, found.stalled)


def record_outcome(command: Command, outcome: CommandOutcome) -> None:
    """Take in what the node says of a command. A final state never changes."""
    changes = structs.asdict(outcome)
    del changes["command"]
    if command.state not in Command.UNFINISHED:
        return
    if outcome.state in Command.UNFINISHED:
        # Now, since a deletion ends the command without asking the node.
        if outcome.notices and not command.notices:
            Command.objects.filter(pk=command.pk).update(notices=outcome.notices)
        if command.state == Command.State.CANCELLING:
            del changes["state"]
        assign(command, changes)
        return

    def finish() -> bool:
        if not Command.objects.filter(pk=command.pk, state__in=Command.UNFINISHED).update(**changes):
            return False
        event_detail = {"command": str(command.id), "state": outcome.state, "exit_code": outcome.exit_code}
        audit.record("command_finished", command.session, actor=SYSTEM, **event_detail)
        return True

    if group_commit.atomically(finish):
        assign(command, changes)
    else:
        command.refresh_from_db(fields=list(changes))


def write_stdin(command: Command, data: bytes, *, close: bool, actor: Actor) -> View:
    session, request = (
        command.session,
        WriteStdin(command.session_id, command.id, checked_input(data), close),
    )
    if command.state not in Command.UNFINISHED:
        raise Conflict("command_finished", "The command has already ended.")
    operations.while_awake(session, lambda: node_of(session).call(request), actor=actor)
    return view_command(command)


def cancel_command(command: Command, *, actor: Actor, wait_seconds: float = operations.WAIT_SECONDS) -> View:
    """End its whole tree of processes, waking its session. It is `cancelling` until that session can run."""
    session = command.session
    if view_command(command).command.state == Command.State.RUNNING:
        with transaction.atomic():
            if Command.objects.filter(pk=command.pk, state=command.state).update(
                state=Command.State.CANCELLING
            ):
                audit.record("command_cancelling", session, actor=actor, command=str(command.id))
        command.state = Command.State.CANCELLING
    if command.state == Command.State.CANCELLING:
        try:
            # Before the wake, so that the node sends it as soon as the sandbox runs.
            with suppress(Refusal):
                send_cancel(command)
            operations.while_awake(session, partial(send_cancel, command), actor=actor, queue_seconds=0)
        except Refusal as refusal:
            # Cancels have a reserve of requests, which a long wait in the queue must not use up.
            wait_seconds = min(
                wait_seconds, operations.WAIT_SECONDS if refusal.code == "session_queued" else 0
            )
    return view_command(command, wait_seconds=wait_seconds)


def send_cancel(command: Command) -> None:
    """A state in the bucket need not have it: the row does, and the reconciler repeats it after a wake."""
    node_of(command.session).call(CancelCommand(command.session_id, command.id))


def read_output(command: Command, stream: OutputName, offset: int, *, actor: Actor) -> tuple[int, Download]:
    """The exact bytes from an offset, up to a gap or the end. Also returns how many were written in all."""
    session = command.session
    access.require_raw_exports(session)
    request = ReadOutput(session.id, command.id, stream, offset)
    try:
        total, call = fetching.read(session, lambda client: client.open(request))
    except node.NotRunning:
        raise OutOfRange("output_dropped", "The output was erased with the session.") from None
    if not offset:
        audit.record("output_read", session, actor=actor, command=str(command.id), stream=stream)
    return total, call


def follow_output(
    command: Command, offsets: dict[OutputName, int], *, report_stalls: bool
) -> OutputCall | None:
    """The output from these offsets on, as it comes. None if the node does not have the command."""
    request = FollowOutput(command.session_id, command.id, offsets, report_stalls)
    try:
        call = fetching.read(command.session, lambda client: client.open(request))[1]
    except (node.NotRunning, OutOfRange):
        return None
    # If the client goes before its response begins, nothing else would end the call.
    if slot := slots.current.get():
        slot.on_abandoned(call.interrupt)
    return call


def pending_notices(session: Session) -> list[Notice]:
    """What the next command will be told. It wakes nothing."""
    try:
        return fetching.read(session, lambda client: client.call(GetNotices(session.id)))
    except node.NotRunning:
        return []
