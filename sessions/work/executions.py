"""Running code in a session's Jupyter kernels. An execution is a command that names a kernel."""

from contextlib import suppress
from dataclasses import dataclass
from uuid import UUID

import msgspec

from runtimes.base.sizes import MIB
from runtimes.protocol.kernels import Cell, KeepRendered, ReadResults
from runtimes.protocol.records import Notice
from sessions.core import access, validation
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import OutOfRange
from sessions.core.idempotency import Once
from sessions.formats import results
from sessions.formats.results import Error, Rendered, Renderer, Result
from sessions.lifecycle import operations
from sessions.models import Command, Session, Tenant
from sessions.nodes import node
from sessions.stored import fetching
from sessions.work import command_requests, commands, kernels, programs, waking

MAX_CODE_BYTES = command_requests.MAX_STDIN_BYTES


@dataclass(frozen=True)
class View:
    """An execution with its output so far and, once it has ended, its results."""

    command: Command
    stdout: str
    stderr: str
    truncated: bool
    results: list[Result]
    error: Error | None
    notices: list[Notice]
    execution_count: int | None


def execution_for(actor: Actor, session_id: str | UUID, execution_id: str, *, need: Can) -> Command:
    session = access.session_for(actor, session_id, need=need)
    key = access.parse_id(execution_id, "execution")
    if command := session.commands.exclude(kernel="").filter(id=key).first():
        return command
    raise access.not_found("execution")


def run_execution(
    session: Session,
    *,
    actor: Actor,
    code: str,
    kernel: str = kernels.DEFAULT,
    env: dict[str, str] | None = None,
    cwd: str | None = None,
    timeout_seconds: float | None = None,
    once: Once | None = None,
    wait_seconds: float = operations.WAIT_SECONDS,
    waiter: waking.Waiter | None = None,
) -> View:
    """Start it and wait as `run_command` does. `env` is for this execution, and `cwd` for a new kernel."""
    validation.argument("code", code, MAX_CODE_BYTES)
    programs.check_context(user="user", cwd=cwd, env=env or {})
    cell = Cell(kernel=kernels.check_name(kernel), cwd=cwd, env=env or {})
    timeout_seconds = command_requests.checked_timeout(timeout_seconds)
    request = command_requests.Request(code, cell, code.encode(), timeout_seconds)
    return _view(
        commands.run_request(
            session, request, actor=actor, once=once, wait_seconds=wait_seconds, waiter=waiter
        )
    )


def view_execution(command: Command) -> View:
    """It wakes nothing."""
    return _view(commands.view_command(command))


def wait_for_execution(command: Command, *, waiter: waking.Waiter, wait_seconds: float) -> View:
    return _view(commands.wait_for_command(command, waiter=waiter, wait_seconds=wait_seconds))


def cancel_execution(
    command: Command, *, actor: Actor, wait_seconds: float = operations.WAIT_SECONDS
) -> View:
    """Interrupt it, as Ctrl-C would. Its kernel keeps its variables."""
    return _view(commands.cancel_command(command, actor=actor, wait_seconds=wait_seconds))


def renderer_for(session: Session) -> Renderer:
    # The node keeps an eighth of `output_mb` in each log, and an error needs room too.
    return Renderer(min(results.MAX_TOTAL_BYTES, session.limits["output_mb"] * MIB // 8 * 3 // 4))


def permitted(session: Session, found: list[Result]) -> list[Result]:
    """Asked at each read, since a tenant's exports can be closed after an image was made."""
    is_open = Tenant.objects.filter(pk=session.tenant_id, exports=Tenant.Exports.OPEN)
    if not any(each.png for each in found) or is_open.exists():
        return found
    return [each.without_image(results.WITHHELD) if each.png else each for each in found]


def notices_of(command: Command, rendered: Rendered) -> list[Notice]:
    notices = list(command.notices)
    if rendered.reset:
        detail = (
            "had ended, so this execution got a new one. Its variables and imports were not carried over."
        )
        notices.append(Notice(kind="kernel_reset", detail=f'The kernel "{command.kernel}" {detail}'))
    was_stopped = command.state in (Command.State.CANCELLED, Command.State.TIMED_OUT)
    if was_stopped and rendered.began and not rendered.ended:
        detail = (
            "The code was interrupted, and had not stopped a second later. Later executions wait for it. "
            f'To end it, and lose its variables, delete the kernel "{command.kernel}".'
        )
        notices.append(Notice(kind="kernel_busy", detail=detail))
    return notices


def _view(view: commands.View) -> View:
    command = view.command
    rendered = Rendered() if command.state in Command.UNFINISHED else _rendered(command)
    return View(
        command,
        view.stdout,
        view.stderr,
        view.truncated or rendered.incomplete,
        permitted(command.session, rendered.results),
        rendered.error,
        notices_of(command, rendered),
        rendered.execution_count,
    )


def _rendered(command: Command) -> Rendered:
    session, request = command.session, ReadResults(command.session_id, command.id, results.MAX_RECORDS_BYTES)
    try:
        client, found = fetching.read(session, lambda client: (client, client.call(request)))
    except (node.NotRunning, OutOfRange):
        return Rendered(incomplete=True)
    if found.rendered:
        try:
            return msgspec.msgpack.decode(found.rendered, type=Rendered)
        except msgspec.DecodeError:
            # A full disk or a power cut left it short. The records are still there.
            client.call(KeepRendered(session.id, command.id, found.total, b""))
            found = client.call(request)
    renderer = renderer_for(session)
    renderer.feed(found.records)
    rendered = renderer.finish()
    if renderer.worth_keeping:
        with suppress(node.NotRunning, OutOfRange):
            client.call(KeepRendered(session.id, command.id, found.total, msgspec.msgpack.encode(rendered)))
        # A session that sleeps is not measured again by itself.
        Session.objects.filter(pk=session.pk, state__in=Session.ASLEEP).update(measured=False)
    return rendered
