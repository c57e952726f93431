"""Real sessions that keep working while the machines, the network and the bucket fail under them."""

import os
import random
import signal
import threading
import time
import uuid
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import httpx

from runtimes.drivers import cgroup_tree
from tests.client import Session, eventually

TIMEOUT_SECONDS = 120
LIMITS = {"memory_mb": 192, "disk_mb": 64}
SESSIONS = 4
# It uses the CPU all the while, so that the host can see where it runs.
TICKER = "(exec 9<> <(:); while :; do read -rt 0.06 -u 9; done) >/dev/null 2>&1 &"
SAMPLE_SECONDS, SAMPLES_IN_A_ROW = 0.1, 5


@dataclass
class Subject:
    """What must be true of a session."""

    session: Session
    # The files whose writes were acknowledged, and those of them that were seen to be in the bucket.
    written: set = field(default_factory=set)
    stored: set = field(default_factory=set)
    # A variable of its shell, unless a fault has had the right to take its memory.
    word: str | None = None


class Watch:
    """Looks on the host, past Stockade, for a session whose sandboxes use the CPU on two machines at once."""

    def __init__(self, fleet, subjects):
        self._fleet, self._subjects, self._stopping = fleet, subjects, threading.Event()
        self.seen_running, self.seen_twice = set(), set()

    def __enter__(self):
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def _cpu_seconds(self):
        found = {}
        for machine in list(self._fleet.nodes.values()):
            for key in [subject.session.id for subject in self._subjects]:
                with suppress(OSError):
                    group = cgroup_tree.tree_of(machine.layout.node).group(uuid.UUID(key).hex)
                    found[key, machine.name] = group.cpu_seconds()
        return found

    def _watch(self):
        before, in_a_row = {}, Counter()
        while not self._stopping.wait(SAMPLE_SECONDS):
            now = self._cpu_seconds()
            running = {place for place, seconds in now.items() if seconds > before.get(place, seconds)}
            copies, before = Counter(key for key, _ in running), now
            # Killing a frozen sandbox takes a moment of CPU too.
            in_a_row = Counter({key: in_a_row[key] + 1 for key, count in copies.items() if count > 1})
            self.seen_running |= running
            self.seen_twice |= {key for key, count in in_a_row.items() if count >= SAMPLES_IN_A_ROW}


class Storm:
    def __init__(self, fleet, seed):
        self.fleet, self.chance = fleet, random.Random(seed)
        self.owner = fleet.member(fleet.tenant())
        self.subjects = [Subject(self.owner.session(limits=LIMITS)) for _ in range(SESSIONS)]
        self.faults, self.outcomes, self.refusals = Counter(), Counter(), deque(maxlen=8)

    def ask(self, subject, method, path="", **options):
        """The reply, or None for a refusal or a broken connection. Then it may or may not have happened."""
        with suppress(httpx.TransportError):
            if (response := subject.session.request(method, path, **options)).is_success:
                return response.json()
            self.refusals.append(f"{method} {path}: {response.text}")
        return None

    def shell(self, subject, command, **options):
        body = {"command": command, "shell": "main", "wait_seconds": 20}
        done = self.ask(subject, "POST", "/commands", json=body, **options)
        return done if done and done["exit_code"] == 0 else None

    def write(self, subject, **options):
        name = uuid.uuid4().hex
        if self.shell(subject, f"echo {name} > {name} && sync {name} .", **options):
            subject.written.add(name)

    def verify(self, subject):
        """Wake it, and compare its files and its memory with what was acknowledged."""
        listing = 'echo "word=$WORD"; for f in *; do [ "$(<"$f")" = "$f" ] && echo "$f"; done; true'
        word, *files = eventually(lambda: self.shell(subject, listing), TIMEOUT_SECONDS)["stdout"].split()
        assert subject.written <= set(files), f"{subject.session.id} has lost files"
        assert subject.word in (None, word), f"{subject.session.id} has lost its memory"
        if word == "word=":
            word = f"word={uuid.uuid4().hex}"
            assert self.shell(subject, f"{TICKER} WORD={word.removeprefix('word=')}")
        subject.word = word

    def put_to_sleep(self, subjects):
        for subject in subjects:
            subject.session.suspend()
        for subject in subjects:
            subject.session.until(TIMEOUT_SECONDS, in_bucket=True)
            subject.stored = set(subject.written)

    def wait_for(self, machine, state):
        self.fleet.until_node(machine.name, state)

    def strike(self, fault):
        """One fault, while one session is being changed. Some of the others run, and some sleep."""
        busy, *others = self.chance.sample(self.subjects, SESSIONS)
        for subject in (busy, *others):
            self.verify(subject)
            self.write(subject)
        self._asleep = [subject for subject in others if self.chance.random() < 0.5]
        self.put_to_sleep(self._asleep)
        machine = self.fleet.node_of(self.chance.choice([busy, busy, *others]).session)
        with ThreadPoolExecutor(1) as thread:
            self._change = thread.submit(self._change_state, busy)
            time.sleep(self.chance.uniform(0, 1.2))
            getattr(self, fault)(machine)
            self._change.result()
        self.faults[fault] += 1
        for each in self.fleet.nodes.values():
            if not each.is_destroyed:
                self.wait_for(each, "ready")

    def _change_state(self, subject):
        for _ in range(2):
            if not self.ask(subject, "POST", "/suspend", timeout=5):
                return
            self.write(subject, timeout=5)

    def _on(self, machine):
        return [subject for subject in self.subjects if subject.session.get()["node"] == machine.name]

    def _excuse_memory(self, machine):
        """Of those that were not safe in the bucket, or asleep on its disk."""
        for subject in self._on(machine):
            if subject not in self._asleep:
                subject.word = None

    def _carry_on_without(self, machine, *, recovering):
        """Once it is lost. Returns the sessions that have gone back to their stored state."""
        self.wait_for(machine, "lost")
        self._change.result()
        recovered = []
        for subject in self._on(machine):
            if subject in self._asleep:
                self.verify(subject)
                self.outcomes["woke elsewhere"] += 1
            elif self.chance.random() < recovering and self.ask(subject, "POST", "/recover"):
                recovered.append((subject, subject.written))
                subject.written, subject.word = set(subject.stored), None
                self.verify(subject)
                self.outcomes["recovered"] += 1
        return recovered

    def _expect_newer_data(self, machine, recovered):
        self.wait_for(machine, "ready")
        for subject, newer in recovered:
            session = subject.session
            (kept,) = eventually(lambda s=session: s.ok("GET", "/checkpoints")["items"], TIMEOUT_SECONDS)
            copy = self.owner.session(checkpoint=kept["id"])
            assert newer <= set(copy.sh("ls").split()), f"What {session.id} had on {machine.name} is lost"
            copy.ok("DELETE")
            self.owner.ok("DELETE", f"/checkpoints/{kept['id']}")
            self.outcomes["newer data kept"] += 1

    def kill_web(self, machine):
        self.fleet.kill("web")

    def kill_worker(self, machine):
        self.fleet.kill("worker")

    def kill_node(self, machine):
        machine.kill()
        machine.start()

    def short_partition(self, machine):
        with machine.partitioned():
            time.sleep(self.chance.uniform(0.2, 2))

    def long_partition(self, machine):
        with machine.partitioned():
            recovered = self._carry_on_without(machine, recovering=0.6)
        self._expect_newer_data(machine, recovered)

    def hung_node(self, machine):
        with _stopped(machine.pid("node")):
            recovered = self._carry_on_without(machine, recovering=0.6)
        self._expect_newer_data(machine, recovered)

    def late_return(self, machine):
        machine.power_off()
        self._excuse_memory(machine)
        recovered = self._carry_on_without(machine, recovering=0.6)
        machine.start()
        self._expect_newer_data(machine, recovered)

    def destroyed_node(self, machine):
        machine.destroy()
        self._excuse_memory(machine)
        self._carry_on_without(machine, recovering=1)
        (new := self.fleet.machine(f"n{len(self.fleet.nodes)}")).start()
        self.fleet.add(new)

    def drain(self, machine):
        self.fleet.operator.ok("POST", f"/nodes/{machine.name}/drain")
        self.wait_for(machine, "drained")
        self.fleet.operator.ok("POST", f"/nodes/{machine.name}/uncordon")

    def slow_bucket(self, machine):
        with self._bucket(delay_seconds=0.3):
            self._move_one(machine)

    def absent_bucket(self, machine):
        with self._bucket(refusing=True):
            self._move_one(machine)

    def _move_one(self, machine):
        """A cordon sends its sleeping sessions elsewhere, so they need the bucket."""
        self.fleet.operator.ok("POST", f"/nodes/{machine.name}/cordon")
        for subject in self._asleep[:1]:
            self.write(subject, timeout=2)
        time.sleep(self.chance.uniform(0.2, 1.5))
        self.fleet.operator.ok("POST", f"/nodes/{machine.name}/uncordon")

    @contextmanager
    def _bucket(self, **trouble):
        with ExitStack() as mending:
            for machine in self.fleet.nodes.values():
                for name, value in trouble.items():
                    mending.callback(setattr, machine.to_bucket, name, getattr(machine.to_bucket, name))
                    setattr(machine.to_bucket, name, value)
            yield


@contextmanager
def _stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
