"""Real sessions that write acknowledged data while the installation is damaged under them."""

import os
import random
import signal
import subprocess
import threading
import time
import uuid
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import httpx

from runtimes.storage.pool import Pool
from tests.chaos.copies import Copies
from tests.chaos.disk import lose_unflushed_writes
from tests.client import eventually
from tests.stack import is_alive

COPYING = ("checkpoint", "rollback", "fork", "template")
OPERATIONS = ("start", "suspend", "resume", "publish", "delete", "resize", *COPYING)
SETTLED = ("running", "suspended", "ended")
TIMEOUT_SECONDS = 120
LIMITS = {"memory_mb": 192, "disk_mb": 64}


class Storm:
    def __init__(self, stack, disk, seed):
        self.stack, self.disk, self.chance = stack, disk, random.Random(seed)
        self.owner = stack.member(stack.tenant(quota={"max_running": 3}, auto_approve=True))
        # For each session that has not been asked to end, the files whose writes were acknowledged.
        self.written = {}
        self.published = {}
        self.copies = Copies(self)
        self.faults = Counter()
        self.refusals = deque(maxlen=5)

    def ask(self, method, path, **options):
        """The reply, or None for a refusal or a broken connection. Then it may or may not have happened."""
        with suppress(httpx.TransportError):
            if (response := self.owner.request(method, path, **options)).is_success:
                return response.json()
            self.refusals.append(response.text)
        return None

    def insist(self, method, path, **options):
        return eventually(lambda: self.ask(method, path, **options), TIMEOUT_SECONDS)

    def start(self):
        if made := self.ask("POST", "/sessions", json={"limits": LIMITS}):
            self.written[made["id"]] = {}
        return made and made["id"]

    def write(self, session):
        """Through the file route and through a command that syncs. True if both were acknowledged."""
        first, second = (f"/output/{uuid.UUID(int=self.chance.getrandbits(128)).hex}" for _ in range(2))
        if not self.ask("PUT", f"/sessions/{session}/files?path={first}", content=first[::-1]):
            return False
        self.written[session][first] = first[::-1]
        command = {"command": f"printf {second} > {second} && sync {second} /output"}
        if (done := self.ask("POST", f"/sessions/{session}/commands", json=command) or {}).get(
            "exit_code"
        ) != 0:
            self.refusals.append(done)
            return False
        self.written[session][second] = second
        return True

    def prepare(self, operation):
        """A session that is ready for the operation, and has just been written to."""
        while len(self.written) < 2:
            eventually(self.start, TIMEOUT_SECONDS)
        session = self.chance.choice(sorted(self.written))
        eventually(lambda: self.write(session), TIMEOUT_SECONDS)
        if operation == "resume":
            self.insist("POST", f"/sessions/{session}/suspend")
        elif operation in ("rollback", "template"):
            self.copies.prepare(session)
        return session

    def perform(self, operation, session):
        if operation == "start":
            self.start()
        elif operation == "delete":
            del self.written[session]
            self.ask("DELETE", f"/sessions/{session}")
        elif operation == "resize":
            limits = self.insist("GET", f"/sessions/{session}")["limits"]
            self.ask(
                "PATCH", f"/sessions/{session}", json={"limits": {name: limits[name] + 8 for name in LIMITS}}
            )
        elif operation in COPYING:
            getattr(self.copies, operation)(session)
        elif operation != "publish":
            self.ask("POST", f"/sessions/{session}/{operation}")
        elif publication := self.ask("POST", f"/sessions/{session}/publications", json={"wait_seconds": 3}):
            self.published[publication["id"]] = dict(self.written[session])

    def crash_at_step(self, process, operation, step):
        """False if the operation has fewer steps than that."""
        session, pid = self.prepare(operation), self.stack.pid(process)
        self._arm(pid, step)
        self.perform(operation, session)
        self._arm(pid, 0)
        crashed = not is_alive(pid)
        self.faults["at a step"] += crashed
        self.recover(process, pid if crashed else None)
        return crashed

    def _arm(self, pid, step):
        order = self.stack.layout.data / "crash-at"
        order.write_text(str(step))
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR2)
        eventually(lambda: not order.exists() or not is_alive(pid))

    def kill_at_random(self, process):
        """During an operation on one session, while another is being written to."""
        operation, pid = self.chance.choice(OPERATIONS), self.stack.pid(process)
        session = self.prepare(operation)
        other = next(each for each in sorted(self.written) if each != session)
        threads = [
            threading.Timer(self.chance.uniform(0, 0.5), os.kill, [pid, signal.SIGKILL]),
            threading.Thread(target=lambda: all(self.write(other) for _ in range(5))),
        ]
        for thread in threads:
            thread.start()
        self.perform(operation, session)
        for thread in threads:
            thread.join()
        self.faults["at random"] += 1
        self.recover(process, pid)

    def fill_the_disk(self):
        """While one session sleeps and another writes, by a program that takes whatever is freed."""
        doomed = eventually(self.start, TIMEOUT_SECONDS)
        del self.written[doomed]
        self.insist("POST", f"/sessions/{doomed}/suspend")
        sleeper = self.prepare("resume")
        awake = next(each for each in sorted(self.written) if each != sleeper)
        eventually(lambda: self.write(awake), TIMEOUT_SECONDS)
        writer = "for n in $(seq 300); do head -c 99K /dev/urandom > big$n; sync big$n; done; rm big*"
        self.insist("POST", f"/sessions/{awake}/commands", json={"command": writer, "wait_seconds": 0.2})
        with self.disk.kept_full():
            assert self.insist("DELETE", f"/sessions/{doomed}")["state"] == "ended"
            self.write(awake)
            for session, operation in ((awake, "suspend"), (sleeper, "resume"), (awake, "publications")):
                response = self.owner.post(f"/sessions/{session}/{operation}", json={"wait_seconds": 0.5})
                assert response.status_code != 500, response.text
        self.faults["full disk"] += 1
        self.recover()
        for session in (awake, sleeper):
            eventually(lambda session=session: self.write(session), TIMEOUT_SECONDS)

    def cut_the_power(self):
        """Every process and mount goes at once, and with them whatever had not been flushed."""
        operation = self.chance.choice(OPERATIONS)
        under_way = threading.Thread(target=self.perform, args=[operation, self.prepare(operation)])
        sessions = self.sessions()
        under_way.start()
        time.sleep(self.chance.uniform(0, 0.3))
        pids = [self.stack.pid(name) for name in ("web", "worker", "node")]
        self.stack.kill_supervisor()
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        lose_unflushed_writes(self.disk.path)
        under_way.join()
        self.stack.kill_everything()
        self.disk.unmount()
        self.disk.mount()
        self.stack.start()
        self.faults["power cut"] += 1
        assert {each["id"] for each in sessions} <= {each["id"] for each in self.sessions()}
        self.recover()

    def sessions(self):
        return self.insist("GET", "/sessions?limit=500")["items"]

    def recover(self, process=None, pid=None):
        """Wait, without helping, until nothing is in between states. Then clear away what nobody was told of."""
        if pid:
            eventually(lambda: self.stack.pid(process) != pid and self.stack.is_ready(), TIMEOUT_SECONDS)
        eventually(lambda: all(each["state"] in SETTLED for each in self.sessions()), TIMEOUT_SECONDS)
        self.copies.check()
        for session in sorted(self.written)[2:]:
            self.check_files(session)
            del self.written[session]
        for each in self.sessions():
            if each["state"] != "ended" and each["id"] not in self.written:
                assert self.insist("DELETE", f"/sessions/{each['id']}")["state"] == "ended"
        eventually(self._usage_is_real, 60)

    def _usage_is_real(self):
        usage = self.stack.operator.ok("GET", f"/tenants/{self.owner.tenant}")["usage"]
        sessions = self.sessions()
        running = {each["id"] for each in sessions if each["state"] == "running"}
        on_the_host = {
            each["id"]
            for each in sessions
            if each["id"] in self.written and self.stack.host_traces(each["id"])
        }
        return running == on_the_host and (usage["running"], usage["sessions"]) == (
            len(running),
            len(self.written),
        )

    def run(self, session, command):
        def output():
            done = self.ask("POST", f"/sessions/{session}/commands", json={"command": command}) or {}
            return done.get("exit_code") == 0 and [done["stdout"]]

        return eventually(output, TIMEOUT_SECONDS)[0]

    def files_of(self, session):
        return dict(line.split(":") for line in self.run(session, "grep -r '' /output; true").split())

    def check_files(self, session):
        assert self.written[session].items() <= self.files_of(session).items()

    def finish(self):
        for session in self.written:
            self.check_files(session)
        for publication, files in self.published.items():
            shown = self.insist("GET", f"/publications/{publication}?wait_seconds=100")
            assert shown["state"] == "done" or shown["reason"] == "session_ended", shown
            for artifact in shown["artifacts"]:
                content = self.owner.get(f"/artifacts/{artifact['id']}/content").text
                assert content == files.get(f"/output/{artifact['path']}", content)
        # One whose reply a fault cut off is not among those above, and may still be importing.
        eventually(
            lambda: all(
                each["state"] != "importing" for each in self.insist("GET", "/publications")["items"]
            ),
            TIMEOUT_SECONDS,
        )
        self.written.clear()
        self.recover()
        pool = Pool(self.stack.layout.node)
        eventually(lambda: not any(self.stack.layout.node.glob("checkpoints/*")), 60)
        assert (self.disk.mounts_within(), os.listdir(pool.volumes)) == ([str(pool.mount_point)], [])
        assert str(pool.volumes) not in subprocess.getoutput("losetup --list")
        assert not [path for path in self.stack.cgroups() if path.parent.name.startswith("stockade-")]
        assert not self.stack.sandbox_processes()
        assert not list(Path(self.stack.layout.node).glob("gvisor/*"))
        assert not self.stack.operator.ok("GET", "/orphans")["items"]
        assert self.stack.operator.ok("GET", "/capacity").items() >= {"running": 0, "memory_mb": 0}.items()
