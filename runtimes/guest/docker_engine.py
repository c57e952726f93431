"""Docker's engine, in a microVM whose class has that option. It starts when a client first connects.

It runs beside the agent and sees the same files, so that bind mounts work, but keeps every capability.
Whoever can use it therefore controls the guest's kernel. No guard on the host relies on that kernel.
"""

import json
import os
import resource
import select
import shlex
import shutil
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from runtimes.guest import docker_runc, proxy
from runtimes.guest.accounts import ROOT, USER
from runtimes.guest.mounts import NEW_CGROUPS, NEW_MOUNTS, PLAIN, mount, unmount, unshare, write

SOCKET, LOG, _PROGRAMS = "/run/docker.sock", "/run/docker.log", "/run/stockade/docker"
MAX_OPEN_FILES = 65536
_CGROUPS = "/sys/fs/cgroup"
_RUNC_HOOK = (
    f"import sys; sys.path.append({__file__.removesuffix('/runtimes/guest/docker_engine.py')!r}); "
    "from runtimes.guest import docker_runc; docker_runc.add_gateway(sys.argv)"
)
_NO_ENGINE = (
    "Stockade: this session's image has no Docker engine. "
    "Create a session with the image named docker, or with another that has the package docker.io."
)
_DOCKERD = (
    *("dockerd", "--host=fd://", "--log-level=warn", "--storage-driver=overlay2"),
    # Nothing answers there, so a look-up fails at once. The gateway resolves names itself.
    *(f"--bip={docker_runc.BRIDGE}/16", f"--dns={docker_runc.BRIDGE}"),
)


def start(python: list[str]) -> None:
    """Called by the container's first process, before it drops its capabilities and becomes the agent."""
    proxy.Proxy.address = "0.0.0.0"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET)
    os.chown(SOCKET, ROOT.uid, USER.uid)
    os.chmod(SOCKET, 0o660)
    listener.listen(128)
    _install_programs(python)
    # Its root is the workload's cgroup, so containers are frozen and counted with everything else.
    unshare(NEW_CGROUPS)
    mount("cgroup", _CGROUPS, "cgroup2", PLAIN)
    # A cgroup with processes of its own can give no controller to those below it.
    os.mkdir(f"{_CGROUPS}/session")
    write(f"{_CGROUPS}/session/cgroup.procs", 0)
    unmount(_CGROUPS)
    if not os.fork():
        try:
            _supervise(listener)
        finally:
            os._exit(1)
    listener.close()


def _install_programs(python: list[str]) -> None:
    runc_hook = [*python, "-c", _RUNC_HOOK]
    scripts = {
        # containerd and BuildKit look for runc on the PATH, so every container and build step comes here.
        "runc": f'case " $* " in *" --bundle "* | *" --process "*)\n'
        f'  {shlex.join(runc_hook)} "$@" || exit\nesac\n'
        f'PATH={ROOT.path} exec runc "$@"',
        "no-engine": f'[ -x /usr/bin/docker ] && exec /usr/bin/docker "$@"\n'
        f"echo {shlex.quote(_NO_ENGINE)} >&2; exit 127",
    }
    os.mkdir(_PROGRAMS)
    for name, script in scripts.items():
        write(f"{_PROGRAMS}/{name}", f"#!/bin/sh\n{script}\n")
        os.chmod(f"{_PROGRAMS}/{name}", 0o755)
    if not shutil.which("docker", path=ROOT.path):
        with suppress(OSError):
            os.symlink(f"{_PROGRAMS}/no-engine", "/usr/local/bin/docker")


def _supervise(listener: socket.socket) -> NoReturn:
    # The first two are the agent's channel.
    for descriptor in (0, 1):
        os.dup2(2, descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES,) * 2)
    unshare(NEW_MOUNTS)
    unmount("/proc/sys")
    mount("cgroup", _CGROUPS, "cgroup2", PLAIN)
    while True:
        select.select([listener], [], [])
        if not shutil.which("dockerd", path=ROOT.path):
            _refuse_waiting(listener, _NO_ENGINE)
            continue
        try:
            if _run_engine(listener) > 0:
                with open(LOG, errors="replace") as log:
                    last = "".join(log.readlines()[-1:]).strip()[-500:]
                _refuse_waiting(listener, f"Stockade: Docker's engine failed. {LOG} ends with: {last}")
        except OSError as error:
            _refuse_waiting(listener, f"Stockade: Docker's engine could not be started: {error}")


def _run_engine(listener: socket.socket) -> int:
    """Returns its exit code, which is negative if it was killed. It takes the socket as from systemd."""
    environment = proxy.ENVIRONMENT | {"PATH": f"{_PROGRAMS}:{ROOT.path}", "LISTEN_FDS": "1"}
    pid = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", 'LISTEN_PID=$$ exec "$@"', "sh", *_DOCKERD],
        environment,
        file_actions=[
            (os.POSIX_SPAWN_DUP2, listener.fileno(), 3),
            (os.POSIX_SPAWN_OPEN, 1, LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ],
        setsid=True,
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],
    )
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _refuse_waiting(listener: socket.socket, message: str) -> None:
    """Answer as the engine's API would, so that the client prints the message."""
    body = json.dumps({"message": message})
    head = "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nConnection: close\r\n"
    while select.select([listener], [], [], 0)[0]:
        with suppress(OSError), listener.accept()[0] as client:
            client.settimeout(1)
            client.recv(65536)
            client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
