"""Calls about kernels and their results."""

from msgspec import ValidationError, convert

from runtimes.base.errors import RuntimeFailure
from runtimes.drivers.streams import guest_text
from runtimes.kernels import client
from runtimes.node import guest_programs
from runtimes.node.calls.commands import command_in
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.results import RECORDS, RENDERED
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.kernels import KeepRendered, KernelList, ManageKernels, ReadResults, Results


@handles_in_session(ReadResults)
async def read_results(context: Context, session: Session, request: ReadResults) -> Results:
    logs = command_in(session, request.command).logs
    total, rendered = logs[RECORDS].total, logs[RENDERED]
    if rendered.total:
        return Results(total, rendered=rendered.read(0, rendered.total))
    head, tail = logs[RECORDS].head_and_tail(request.max_bytes)
    return Results(total, records=head + tail if len(head) + len(tail) == total else head + b"\n" + tail)


@handles_in_session(KeepRendered)
async def keep_rendered(context: Context, session: Session, request: KeepRendered) -> None:
    command = command_in(session, request.command)
    if command.finished and command.logs[RECORDS].total == request.total:
        session.commands.erase(command.logs[RENDERED])
        session.commands.store(command.logs[RENDERED], 0, request.rendered)


@handles_in_session(ManageKernels)
async def manage_kernels(context: Context, session: Session, request: ManageKernels) -> KernelList:
    await session.use()
    asked = {"action": request.action, "name": request.name, "cwd": request.cwd}
    try:
        answer = await guest_programs.run(
            session, client, asked, session.settings.agent_seconds, as_user=True
        )
        found = convert(answer, KernelList)
    except (RuntimeFailure, ValidationError) as error:
        raise NodeError("guest_error", f"The kernels could not be reached: {guest_text(error)}") from None
    listed = list(found.kernels.items())[: client.MAX_KERNELS]
    kernels = {guest_text(name, 64): guest_text(cwd, 4096) for name, cwd in listed}
    return KernelList(kernels, found.error, guest_text(found.detail))
