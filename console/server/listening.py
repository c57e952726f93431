"""Opening the console's port."""

import errno
import socket

from runtimes.base.tools import SetupError

BACKLOG = 1024


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except UnicodeError as error:
        raise SetupError(f"{host!r} is not a host name or an address.") from error
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"Port {port} on {host} is taken. Choose another with --port.") from error
        raise SetupError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error


def connectable(host: str) -> str:
    """The address to connect to, for a server on this machine that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
