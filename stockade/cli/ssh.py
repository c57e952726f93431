"""`stockade ssh`: OpenSSH's ProxyCommand, and the settings that go with it."""

import asyncio
import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from stockade import Client
from stockade.cli.common import Failure, print_json, warn, with_client
from stockade.cli.sockets import DENIED, GONE, first_of, open_socket

SUFFIX = ".stockade"
SETTINGS = {
    "User": "user",
    # The token authenticates, so a hostile server is shown no key and can ask for no password.
    "PreferredAuthentications": "none",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    # Stockade has already chosen the session, and each connection has a new host key.
    "StrictHostKeyChecking": "no",
    "UserKnownHostsFile": "/dev/null",
    "UpdateHostKeys": "no",
    "LogLevel": "ERROR",
    "ServerAliveInterval": "60",
}
_ACCESS_LOST = "The connection was closed, because you may no longer control this session."
_ENDINGS = {DENIED: _ACCESS_LOST, GONE: _ACCESS_LOST}
_LOST = "The connection was lost. The session may have been suspended, or Stockade restarted."


def ssh(arguments: Namespace) -> int:
    if arguments.token_file:
        try:
            os.environ["STOCKADE_TOKEN"] = Path(arguments.token_file).expanduser().read_text()
        except (OSError, ValueError) as error:
            warn(f"Cannot read a token from {arguments.token_file}: {getattr(error, 'strerror', error)}.")
            return 1
    return _ssh(arguments)


@with_client()
def _ssh(client: Client, arguments: Namespace) -> None:
    settings = {"ProxyCommand": _proxy_command(client, arguments.token_file)} | SETTINGS
    if arguments.config and arguments.json:
        print_json({"Host": f"*{SUFFIX}"} | settings)
    elif arguments.config:
        print(f"Host *{SUFFIX}", *(f"    {name} {value}" for name, value in settings.items()), sep="\n")
    else:
        session = client.session(arguments.session.removesuffix(SUFFIX))
        if not os.isatty(0):
            asyncio.run(_proxy(client, session.id))
            return
        try:
            options = (f"-o{name}={value}" for name, value in settings.items())
            os.execvp("ssh", ["ssh", *options, session.id + SUFFIX])
        except FileNotFoundError:
            raise Failure("Install OpenSSH's client, or use `stockade attach`.", "local_error") from None


def _proxy_command(client: Client, token_file: str | None) -> str:
    """It names all that it needs, since an editor starts it without the shell's variables."""
    words = ["env", f"STOCKADE_URL={client.url}"]
    words += [f"STOCKADE_TENANT={client.tenant}"] if client.tenant else []
    # -P, or a folder named `stockade` where ssh runs, perhaps copied from a sandbox, would be imported.
    words += [sys.executable, "-P", "-m", "stockade.cli", "ssh"]
    words += ["--token-file", str(Path(token_file).expanduser().absolute())] if token_file else []
    return shlex.join(words).replace("%", "%%") + " -- '%n'"


async def _proxy(client: Client, session_id: str) -> None:
    async with open_socket(client, f"/ws/sessions/{session_id}/ssh") as socket:
        try:
            await first_of(_to_stdout(socket), _from_stdin(socket))
        except ConnectionClosed:
            if socket.close_code != 1000:
                raise Failure(_ENDINGS.get(socket.close_code or 0, _LOST), "closed") from None


async def _to_stdout(socket: ClientConnection) -> None:
    def write(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    while True:
        await asyncio.to_thread(write, await socket.recv(decode=False))


async def _from_stdin(socket: ClientConnection) -> None:
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), sys.stdin
    )
    while data := await reader.read(65536):
        try:
            await socket.send(data)
        except ConnectionClosed:
            # What the server sent last has still to be written.
            await asyncio.Future()
