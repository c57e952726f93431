"""The figures of docs/scaling.md, which says how to run this."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import django
import psycopg
import redis

from benchmarks.by_hand.costs import ROOMY, Family, cpu_of, idle_cpu, show
from benchmarks.by_hand.single_machine import timed
from benchmarks.usage import descendants, memory_mib
from tests.client import Session
from tests.nodes.fleet import Fleet, Machine
from tests.scale.services import ObjectStore, Postgres, Redis

RUNNING, PLANNED, SUSPENDED, TENANTS = 500, 20_000, 1_000_000, 50
CLIENTS, COMMANDS = 16, 800
WAKES, UNWATCHED_SECONDS = 11, 20


@contextmanager
def fleet_of(names, **settings):
    with (
        Postgres() as postgres,
        Redis() as broker,
        ObjectStore() as bucket,
        Fleet(postgres, broker, bucket, names, **settings) as fleet,
    ):
        fleet.postgres_pid = postgres.pid
        yield fleet
        assert "Traceback" not in fleet.log, fleet.log


def query(fleet, text, *parameters):
    with psycopg.connect(fleet.database_url, autocommit=True) as database:
        cursor = database.execute(text, parameters or None)
        return cursor.fetchone() if cursor.description else None


def wakes():
    """Two real nodes. Wakes on the session's own node and on the other take turns."""
    with fleet_of(("a", "b")) as fleet:
        session = fleet.member(fleet.tenant()).session()
        session.sh("true", shell="main")
        times = [_sleep_and_wake(fleet, session, moves) for _ in range(WAKES) for moves in (False, True)]
        stored, woken, sent = zip(*times, strict=True)
        local, remote = statistics.median(woken[::2]), statistics.median(woken[1::2])
        show("Wake to first output, ms", {"own node": local, "other node": remote}, 1000)
        show("The other node's against the own", {"ratio": remote / local})
        show(
            "Each state",
            {"seconds to store": statistics.median(stored), "MiB": statistics.median(sent) / 2**20},
        )


def _sleep_and_wake(fleet, session, moves):
    session.suspend()
    began = time.perf_counter()
    node = session.until(600, in_bucket=True)["node"]
    stored = time.perf_counter() - began
    of_session = "SELECT stored_id FROM sandboxes_session WHERE id = %s"
    (sent,) = query(
        fleet, f"SELECT size_bytes FROM sandboxes_storedstate WHERE id = ({of_session})", session.id
    )
    if moves:
        fleet.operator.ok("POST", f"/nodes/{node}/cordon")
    # Or erasing the state before this one would count against the wake.
    time.sleep(2.5)
    began = time.perf_counter()
    session.sh("true")
    woken, now = time.perf_counter() - began, session.get()
    assert now["last_resume"]["memory"]
    assert (now["node"] != node) == moves
    if moves:
        fleet.operator.ok("POST", f"/nodes/{node}/uncordon")
    return stored, woken, sent


class Simulated(Machine):
    """With no namespace, since its relay would take more of the CPU than the node does."""

    def connect(self, fleet):
        pass

    def start(self, *, wait=True):
        command = ["setpriv", "--pdeathsig=KILL", sys.executable, "-m", "benchmarks.by_hand.simulated_node"]
        with open(self._log, "a") as log:
            self.processes["node"] = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        self.wait_until_listening()


def grow(fleet, count):
    while len(fleet.nodes) < count:
        (machine := fleet.machine(f"n{len(fleet.nodes)}", kind=Simulated)).start()
        fleet.add(machine)


def start_sessions(owners, count):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(lambda n: owners[n % len(owners)].session(idle_seconds=86_400), range(count)))


def parts_of(fleet, *webs):
    return {
        "web": {fleet.pid("web"), *(web.process.pid for web in webs)},
        "worker": {fleet.pid("worker")},
        "nodes": {machine.pid("node") for machine in fleet.nodes.values()},
        "PostgreSQL": Family(fleet.postgres_pid),
    }


@contextmanager
def locks_sampled(fleet):
    """Gives a dict that then holds the mean numbers of transactions in each condition."""
    from sessions.core.locks import ADMISSION

    conditions = {
        "writing": "SELECT count(*) FROM pg_locks WHERE locktype = 'transactionid' AND granted",
        "waiting for a lock": "SELECT count(*) FROM pg_locks WHERE NOT granted",
        "admitting": "SELECT count(*) FROM pg_locks WHERE granted AND locktype = 'advisory' "
        "AND (classid::bigint << 32 | objid::bigint) = %(admission)s",
    }
    means, sums, stopping = {}, Counter(), threading.Event()

    def sample():
        text = f"SELECT {', '.join(f'({each})' for each in conditions.values())}"
        with psycopg.connect(fleet.database_url, autocommit=True) as database:
            while not stopping.wait(0.037):
                row = database.execute(text, {"admission": ADMISSION.number}).fetchone()
                sums.update(dict(zip(conditions, row, strict=True)), samples=1)

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            yield means
        finally:
            stopping.set()
        sampling.result()
    means |= {name: sums[name] / sums["samples"] for name in conditions}


def commands():
    """Two web processes, and sixteen clients with a session each, spread over more and more nodes."""
    with fleet_of((), RUNTIMES="kubernetes") as fleet, fleet.another("web", LOG_LEVEL="warning") as web:
        owners = [fleet.member(fleet.tenant(quota=ROOMY)) for _ in range(2)]
        for count in (1, 2, 4, 8):
            grow(fleet, count)
            made = start_sessions(owners, CLIENTS)
            assert len({each.get()["node"] for each in made}) == count
            made[CLIENTS // 2 :] = [
                Session(web.client(each.client), each.id) for each in made[CLIENTS // 2 :]
            ]
            _run_in_each(made, 10)
            with cpu_of(parts_of(fleet, web)) as used, locks_sampled(fleet) as transactions:
                began = time.monotonic()
                _run_in_each(made, COMMANDS // CLIENTS)
                seconds = time.monotonic() - began
            print(f"{count} nodes: {COMMANDS / seconds:.0f} commands a second")
            show("  CPU ms for each", used, 1000 / COMMANDS)
            show("  Mean transactions", transactions)
            for each in made:
                each.ok("DELETE")


def _run_in_each(sessions, count):
    with ThreadPoolExecutor(len(sessions)) as threads:
        list(threads.map(lambda each: [each.sh("true") for _ in range(count)], sessions))


def copy_row(fleet, session, count, **changes):
    """Rows alone, spread over the tenants."""
    own = (
        "jsonb_build_object('id', gen_random_uuid(), 'created_at', now() - n * interval '1 s', "
        f"'tenant_id', (SELECT min(tenant_id) FROM sandboxes_session) + mod(n, {TENANTS}))"
    )
    query(
        fleet,
        "INSERT INTO sandboxes_session SELECT copy.* "
        "FROM sandboxes_session AS model, generate_series(1, %s) AS n, "
        f"jsonb_populate_record(model, {own} || %s::jsonb) AS copy WHERE model.id = %s",
        *(count, json.dumps(changes), session.id),
    )
    query(fleet, "VACUUM ANALYZE")


def crowd():
    """Two full simulated nodes, and a million rows for sleeping sessions."""
    with fleet_of((), RUNTIMES="kubernetes", MAX_RUNNING=300) as fleet:
        grow(fleet, 2)
        owners = [fleet.member(fleet.tenant(quota=ROOMY)) for _ in range(TENANTS)]
        made = start_sessions(owners, RUNNING)
        (model := made.pop()).suspend()
        copy_row(fleet, model, SUSPENDED, in_bucket=True, on_node=False, measured=True)
        (size,) = query(fleet, "SELECT pg_total_relation_size('sandboxes_session')")
        print(f"Rows and indexes of each session: {size / SUSPENDED:.0f} bytes")
        with locks_sampled(fleet) as transactions:
            idle = idle_cpu(parts_of(fleet))
        show("Share of a core when idle", idle | transactions)
        show("MiB", {name: memory_mib(descendants(set(pids))) for name, pids in parts_of(fleet).items()})
        sessions = itertools.cycle(made)
        timed("A command", 100, lambda: next(sessions).run("true"))
        timed("100 sessions, as a member", 20, partial(owners[1].ok, "GET", "/sessions"))
        timed("100 sessions, as the operator", 20, partial(fleet.operator.ok, "GET", "/sessions"))
        timed("Tenants with their usage", 3, partial(fleet.operator.ok, "GET", "/tenants"))
        _cost_of(fleet, "command", made, lambda each: each.run("true"), idle)
        _cost_of(fleet, "suspension and wake", made[:50], _suspend_and_wake, idle)
        _leaders_own_work(fleet)
        _charge_rows(fleet, made[-1])
        _cost_of(fleet, f"suspension and wake with {PLANNED} charged", made[:50], _suspend_and_wake, idle)


def _leaders_own_work(fleet):
    """With the nodes' locks taken, for less than a lease, neither worker watches them."""
    with fleet.another("worker") as other, redis.Redis.from_url(fleet.env["STOCKADE_REDIS_URL"]) as locks:
        for name in fleet.nodes:
            locks.set(f"stockade:watch:{name}", "benchmark", ex=UNWATCHED_SECONDS + 2)
        time.sleep(2)
        with cpu_of({"leader": {fleet.pid("worker")}, "other": {other.process.pid}}) as used:
            time.sleep(UNWATCHED_SECONDS)
        show("Share of a core for two workers, without leases", used, 1 / UNWATCHED_SECONDS)


def _charge_rows(fleet, session):
    """Running sessions on a node that is not listed, so that admission reads them and nobody calls it."""
    from sessions.models import Node

    query(
        fleet,
        "INSERT INTO sandboxes_node SELECT copy.* FROM sandboxes_node AS model, "
        "jsonb_populate_record(model, %s::jsonb) AS copy LIMIT 1",
        json.dumps({"name": (name := f"{Node.GONE}crowd"), "url": "", "disk_id": "", "answers": False}),
    )
    copy_row(fleet, session, PLANNED - RUNNING, node_id=name, runtime={"driver": "gvisor"})


def _suspend_and_wake(session):
    session.suspend()
    assert session.ok("POST", "/resume")["state"] == "running"


def _cost_of(fleet, title, sessions, work, idle):
    with locks_sampled(fleet) as transactions, cpu_of(parts_of(fleet)) as used:
        began = time.monotonic()
        for each in sessions:
            work(each)
        seconds = time.monotonic() - began
    beyond = {name: spent - idle[name] * seconds for name, spent in used.items()}
    beyond["admission's lock"] = transactions["admitting"] * seconds
    show(f"ms for each {title}, beyond idle", beyond, 1000 / len(sessions))


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    for chosen in sys.argv[1:] or ("wakes", "commands", "crowd"):
        {"wakes": wakes, "commands": commands, "crowd": crowd}[chosen]()
