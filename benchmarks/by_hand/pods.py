"""The costs that the capacity plan of docs/scaling.md is worked out from. That page says how to run this."""

import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psycopg

from benchmarks.by_hand.single_machine import timed
from benchmarks.usage import cpu_seconds, descendants, memory_mib
from tests.client import eventually
from tests.cluster.cluster import Cluster
from tests.cluster.fixtures import beside
from tests.scale.services import Postgres, Redis
from tests.scale.spread import Spread

PODS, RUNNING, SUSPENDED, TENANTS = 40, 2000, 100_000, 50
SMALL = {"memory_mb": 128, "disk_mb": 64}
ROOMY = {"max_running": 1000, "max_sessions": 100_000, "cpus": 1000, "memory_mb": 10**7, "storage_mb": 10**9}
SETTLE_SECONDS, WATCH_SECONDS = 40, 45


def named(program, below):
    return {pid for pid in descendants(below) if Path(f"/proc/{pid}/comm").read_text().strip() == program}


def own_cpu_seconds(pids):
    """With threads that have ended, which the figures of single tasks lose."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in fields) / 100


@contextmanager
def cpu_of(parts):
    """Gives a dict that then holds the CPU seconds which each part has used."""
    used, before = {}, {name: own_cpu_seconds(pids) for name, pids in parts.items()}
    yield used
    used |= {name: own_cpu_seconds(pids) - before[name] for name, pids in parts.items()}


def show(title, figures, scale=1.0):
    print(
        f"{title}: " + ", ".join(f"{name} {value * scale:.2f}" for name, value in figures.items()), flush=True
    )


def idle_cpu(parts):
    time.sleep(SETTLE_SECONDS)
    with cpu_of(parts) as used:
        time.sleep(WATCH_SECONDS)
    return {name: seconds / WATCH_SECONDS for name, seconds in used.items()}


def services(running):
    return running.enter_context(Postgres()), running.enter_context(Redis())


def pods():
    """Real Pods under runc, on the two machines of the test cluster."""
    with ExitStack() as running:
        cluster = running.enter_context(Cluster())
        running.enter_context(beside(cluster))
        stack = running.enter_context(Spread(*services(running), RUNTIMES="kubernetes", **cluster.settings()))
        owner = stack.member(stack.tenant(quota=ROOMY))
        start = partial(owner.session, limits=SMALL, idle_seconds=3600, wait_seconds=200)
        made = [start(), start()]
        timed("A new session's first output", 8, lambda: made.append(start()) or made[-1].sh("true"))
        session = made[0]
        wake = partial(session.sh, "true")
        timed("Suspend", 8, session.suspend, wake)
        timed("Wake to first output", 8, wake, session.suspend)
        timed("Publish one file", 5, session.publish, lambda: session.sh("date +%N > /output/file"))
        wake()
        timed("`true` in a lasting shell", 200, partial(session.sh, "true", shell="main"))
        with session.terminal().viewer() as viewer:
            viewer.read_until(b"$")
            timed("Keystroke echo", 500, lambda: viewer.socket.send(b"x") or viewer.socket.recv())
        session.sh("head -c 40M /dev/urandom > /tmp/big")
        timed("Download 40 MiB", 5, lambda: session.request("GET", "/files?path=/tmp/big").raise_for_status())

        everything = {threading.get_native_id()}
        parts = {name: {stack.pid(name)} for name in ("node", "web", "worker")}
        parts |= {name: named(name, everything) for name in ("kube-apiserver", "kubelet", "containerd")}
        with cpu_of(parts) as used:
            for _ in range(500):
                session.sh("true", shell="main")
        show("CPU ms for each command", used, 1000 / 500)
        few = len(made), idle_cpu(parts), {name: memory_mib(pids) for name, pids in parts.items()}
        with cpu_of(parts) as used:
            made += [start() for _ in range(PODS)]
        show("CPU ms for each start", used, 1000 / PODS)
        idle = idle_cpu(parts)
        show(
            "Thousandths of a core for each idle session",
            {name: idle[name] - few[1][name] for name in idle},
            1000 / PODS,
        )
        show(
            "MiB for each", {name: memory_mib(pids) - few[2][name] for name, pids in parts.items()}, 1 / PODS
        )
        shims = named("containerd-shim", everything)
        inside, before = descendants(shims), time.monotonic()
        spent = cpu_seconds(inside)
        time.sleep(10)
        share = (cpu_seconds(inside) - spent) / (time.monotonic() - before)
        show(
            "Each Pod with its shim",
            {"MiB": memory_mib(inside), "thousandths of a core": share * 1000},
            1 / len(shims),
        )
        made[-1].sh("true")
        made[-1].suspend()
        folders = (
            stack.layout.node / part / made[-1].id.replace("-", "") for part in ("sessions", "kubernetes")
        )
        print(f"The node's files for a suspended session: {sum(map(du, folders))} KiB")
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda each: each.ok("DELETE", "?wait_seconds=200"), made))


def du(folder):
    return int(subprocess.check_output(["du", "-sk", folder]).split()[0])


@contextmanager
def lock_waits(url):
    """Gives a dict that then holds how many transactions were waiting for a lock, on average."""
    share, samples, stopping = {}, [], threading.Event()

    def sample():
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        with psycopg.connect(url, autocommit=True) as database:
            while not stopping.wait(0.013):
                samples.append(database.execute(waiting).fetchone()[0])

    with ThreadPoolExecutor(1) as thread:
        thread.submit(sample)
        yield share
        stopping.set()
    share["waiting for locks"] = sum(samples) / len(samples)


FILL = f"""
from sessions.models import Session, Tenant

model, tenants = Session.objects.first(), list(Tenant.objects.exclude(slug="default"))
fields = {{name: value for name, value in vars(model).items() if name not in ("_state", "id", "tenant_id")}}
for _ in range({SUSPENDED} // 1000):
    Session.objects.bulk_create(Session(**fields, tenant=tenants[n % len(tenants)]) for n in range(1000))
"""


def crowd():
    """Real web, worker, node, PostgreSQL and Redis at the plan's size. Only the sandboxes are simulated."""
    with ExitStack() as running:
        stack = Spread(*services(running), RUNTIMES="kubernetes", MAX_RUNNING=RUNNING + 100)
        running.push(stack)
        node = subprocess.Popen([sys.executable, "-m", "benchmarks.by_hand.simulated_node"], env=stack.env)
        running.callback(node.wait)
        running.callback(node.kill)
        web, worker = (
            running.enter_context(stack.another(name, LOG_LEVEL="warning")) for name in ("web", "worker")
        )
        stack.url = web.url
        owners = [stack.member(stack.tenant(quota=ROOMY)) for _ in range(TENANTS)]
        eventually(stack.layout.node_socket.exists)
        owners[0].session().suspend()
        subprocess.run([sys.executable, "manage.py", "shell", "-v0", "-c", FILL], env=stack.env, check=True)
        with psycopg.connect(stack.database_url, autocommit=True) as database:
            database.execute("VACUUM ANALYZE")
            size = database.execute("SELECT pg_total_relation_size('sandboxes_session')").fetchone()[0]
        print(f"Rows and indexes of each session: {size / SUSPENDED:.0f} bytes")
        began = time.monotonic()
        with ThreadPoolExecutor(4) as threads:
            made = list(threads.map(lambda n: owners[n % TENANTS].session(idle_seconds=3600), range(RUNNING)))
        print(f"Starts, four at a time: {RUNNING / (time.monotonic() - began):.1f} a second", flush=True)

        own = {"node": {node.pid}, "web": {web.process.pid}, "worker": {worker.process.pid}}
        with lock_waits(stack.database_url) as waits:
            idle = idle_cpu(own)
        show("Share of a core when idle", idle | waits)
        show("MiB", {name: memory_mib(pids) for name, pids in own.items()})
        sessions = itertools.cycle(made)
        timed("A command", 300, lambda: next(sessions).run("true"))
        timed("100 sessions, as a member", 30, partial(owners[1].ok, "GET", "/sessions"))
        timed("100 sessions, as the operator", 30, partial(stack.operator.ok, "GET", "/sessions"))
        timed("Tenants with their usage", 10, partial(stack.operator.ok, "GET", "/tenants"))
        for title, count, work in (
            ("command", 1000, lambda each: each.run("true")),
            ("suspension and wake", 100, lambda each: each.suspend() and each.ok("POST", "/resume")),
        ):
            with lock_waits(stack.database_url) as busy, cpu_of(own) as used:
                began = time.monotonic()
                for each in made[:count]:
                    work(each)
                seconds = time.monotonic() - began
            spent = used | {name: share * seconds for name, share in busy.items()}
            beyond = {name: value - (idle | waits)[name] * seconds for name, value in spent.items()}
            show(f"ms for each {title}, beyond idle", beyond, 1000 / count)
        with ThreadPoolExecutor(8) as threads:
            began = time.monotonic()
            list(threads.map(lambda each: each.run("true"), made))
        print(f"Commands, eight at a time: {RUNNING / (time.monotonic() - began):.0f} a second")
        assert "Traceback" not in web.log + worker.log, web.log + worker.log


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ("pods", "crowd"):
        {"pods": pods, "crowd": crowd}[chosen]()
