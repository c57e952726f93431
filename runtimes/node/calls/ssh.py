"""Carrying an ssh connection to a server that the agent starts for it. None of it is stored."""

from runtimes.base.waiting import first_of
from runtimes.channel.flow import ERRORS, OUTPUT
from runtimes.drivers.streams import Transfer, guest_text
from runtimes.images.agents import GUEST_PATH, PYTHON_ARGV
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.ssh import ConnectSsh

LOGIN_ARGV = [*PYTHON_ARGV, f"{GUEST_PATH}/runtimes/guest/ssh_login.py"]
MAX_COMPLAINT_BYTES = 300


class _Server(Transfer):
    lanes = (OUTPUT, ERRORS)
    complaint = b""

    def on_data(self, lane: int, offset: int, data: bytes) -> None:
        if lane == OUTPUT:
            super().on_data(lane, offset, data)
        else:
            self.complaint = (self.complaint + data)[-MAX_COMPLAINT_BYTES:]
            self.consumed(lane, len(data))


@handles_in_session(ConnectSsh)
async def connect_ssh(context: Context, session: Session, request: ConnectSsh) -> None:
    async def outward(data: bytes) -> None:
        while data:
            await peer.send(data)
            data = await server.read()

    async def inward() -> None:
        while True:
            data = await peer.receive()
            # Once the server has gone, what it sent last must still get out.
            if server.attached:
                await server.write(data, None)

    link, server = await session.use(), _Server()
    link.open(server, {"type": "ssh", "env": session.environment({}), "login_argv": LOGIN_ARGV})
    # A suspension would hang up on its shells, and an editor would only wake the session again.
    session.transfers += 1
    try:
        if not (greeting := await context.while_connected(server.read())):
            complaint = guest_text(server.complaint.decode(errors="replace").strip())
            raise NodeError("guest_error", f"The session's ssh server did not start. {complaint}")
        peer = await context.accept(request, None)
        await first_of(outward(greeting), inward())
    finally:
        session.transfers -= 1
        session.touch()
        server.release()
