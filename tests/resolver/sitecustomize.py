"""Loaded by an installation under test. Names below example.com are loopback, and no other name resolves."""

import os
import socket
from pathlib import Path

import crash_points

_resolve = socket.getaddrinfo


def _only_loopback(host, *arguments, **options):
    name = host.decode() if isinstance(host, bytes) else str(host)
    # A test lists this one's addresses in a file.
    if name == "pool.example.com":
        addresses = Path(os.environ["TEST_POOL_FILE"]).read_text().split()
        return [found for each in addresses for found in _only_loopback(each, *arguments, **options)]
    if name.endswith(".example.com") or name == "localhost":
        name = "127.0.0.1"
    if not name.startswith("127.") and name != "::1":
        raise socket.gaierror(socket.EAI_NONAME, "Tests resolve only their own names")
    return _resolve(name, *arguments, **options)


socket.getaddrinfo = _only_loopback
crash_points.listen()

if folder := os.environ.get("TEST_APT_FOLDER"):
    from runtimes.images import apt_sources

    apt_sources.APT_FOLDER = Path(folder)
