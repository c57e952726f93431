"""A tenant that takes all that it can of each shared resource at once, through the public API."""

import os
import resource
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http.client import HTTPException
from typing import Self

from benchmarks.installation import Api, Refused
from runtimes.base.sizes import MIB

SMALL = {"cpus": 1, "memory_mb": 256}
BUSY_SESSIONS, BURST_SECONDS, PAUSE_SECONDS = 3, 5, 0.5
REFUSAL_SECONDS = 120
UPLOAD_BYTES = 30 * MIB
_FORK_BOMB = "bomb() { bomb | bomb & }; bomb 2>/dev/null; sleep 100"
_BUSY_LOOPS = "while :; do :; done & while :; do :; done"


class HostileTenant:
    """`outcomes` counts how each kind of load ended, which shows that it really met its limit."""

    def __init__(self, api: Api, *, disk_mb: int, waits: int, keeps_files: bool) -> None:
        self._port, self._token = api.port, api.token
        self._disk_mb, self._waits, self._keeps_files = disk_mb, waits, keeps_files
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._held: list[str] = []
        self.outcomes: dict[str, Counter[str]] = {}

    def __enter__(self) -> Self:
        # Each wait takes a descriptor here too.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        api = Api(self._port, self._token)
        loads = [self.disk, self.memory, self.forks, self.output, self.waits, *[self.cpu] * BUSY_SESSIONS]
        sessions = [api.session(limits=SMALL | {"disk_mb": self._disk_mb}) for _ in loads]
        for load, session in zip([*loads, self.holds, self.uploads], [*sessions, "", ""], strict=True):
            counts = self.outcomes.setdefault(load.__name__, Counter())
            self._threads.append(threading.Thread(target=self._repeat, args=[load, session, counts]))
            self._threads[-1].start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        try:
            # This also ends the calls that wait for a session that has yielded.
            Api(self._port, self._token).delete_all()
        finally:
            for thread in self._threads:
                thread.join()
        Api(self._port, self._token).delete_all()

    def _repeat(self, load: Callable[[Api, str], str], session: str, counts: Counter[str]) -> None:
        api = Api(self._port, self._token)
        while not self._stopped.is_set():
            try:
                outcome = load(api, session)
            except Refused as refusal:
                outcome = refusal.code
            except (OSError, HTTPException) as error:
                outcome = type(error).__name__
            if not self._stopped.wait(PAUSE_SECONDS):
                counts[outcome] += 1

    def disk(self, api: Api, session: str) -> str:
        tidy = "" if self._keeps_files else "rm -f fill; "
        done = api("POST", f"{session}/commands", command=f"{tidy}cat /dev/zero >> fill", wait_seconds=300)
        return "ENOSPC" if "No space left" in done["stderr"] else str(done["state"])

    def memory(self, api: Api, session: str) -> str:
        script = "blocks = []\nwhile True: blocks.append(b'x' * 2**23)"
        done = api("POST", f"{session}/commands", argv=["python3", "-c", script], wait_seconds=300)
        return str(done["reason"] or done["state"])

    def forks(self, api: Api, session: str) -> str:
        return _burst(api, session, _FORK_BOMB)

    def cpu(self, api: Api, session: str) -> str:
        """They go on while the tenant's other calls are refused. Each later try finds the shell busy."""
        fields = {"shell": "busy", "timeout_seconds": 3600, "wait_seconds": 0}
        return str(api("POST", f"{session}/commands", command=_BUSY_LOOPS, **fields)["state"])

    def output(self, api: Api, session: str) -> str:
        return _burst(api, session, "yes")

    def holds(self, api: Api, _: str) -> str:
        """Holds all the CPUs that are left, and keeps one more session in the queue."""
        if api("GET", "/sessions?state=queued&name=held")["items"]:
            return "queued"
        size = max(1, 8 >> len(self._held))
        created = api("POST", "/sessions", name="held", limits=SMALL | {"cpus": size}, wait_seconds=5)
        self._held.append(path := f"/sessions/{created['id']}")
        if created["state"] != "queued":
            api("PUT", f"{path}/hold", seconds=3600)
        return str(created["state"])

    def waits(self, api: Api, session: str) -> str:
        """Half of the clients vanish. The command must still be cancelled."""
        started = api("POST", f"{session}/commands", argv=["sleep", "300"], wait_seconds=0)
        command = f"{session}/commands/{started['id']}"
        request = (
            f"GET /api/v1{command}?wait_seconds=300 HTTP/1.1\r\n"
            f"Host: localhost\r\nAuthorization: Bearer {self._token}\r\n\r\n"
        )
        with ExitStack() as open_sockets:
            clients = []
            for _ in range(self._waits):
                clients.append(
                    open_sockets.enter_context(socket.create_connection(("127.0.0.1", self._port)))
                )
                clients[-1].sendall(request.encode())
            # The last is answered last.
            deadline = time.monotonic() + REFUSAL_SECONDS
            while not (refused := _was_refused(clients[-1])) and time.monotonic() < deadline:
                if self._stopped.wait(PAUSE_SECONDS):
                    break
            for client in clients[::2]:
                client.close()
            cancelled = api("POST", f"{command}/cancel")["state"]
        return f"{'429' if refused else 'accepted'}, {cancelled}"

    def uploads(self, api: Api, _: str) -> str:
        upload = api("POST", "/uploads?name=noise", os.urandom(UPLOAD_BYTES))
        api("DELETE", f"/uploads/{upload['id']}")
        return "deleted"


def _burst(api: Api, session: str, command: str) -> str:
    done = api(
        "POST", f"{session}/commands", command=command, timeout_seconds=BURST_SECONDS, wait_seconds=300
    )
    return str(done["state"])


def _was_refused(client: socket.socket) -> bool:
    with suppress(OSError):
        return client.recv(12, socket.MSG_DONTWAIT) == b"HTTP/1.1 429"
    return False
