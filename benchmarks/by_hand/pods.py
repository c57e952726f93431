"""What sessions cost as Pods of the Kubernetes driver. docs/kubernetes.md says how to run this."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.by_hand.costs import ROOMY, cpu_of, idle_cpu, show
from benchmarks.by_hand.single_machine import timed
from benchmarks.usage import cpu_seconds, descendants, memory_mib
from tests.cluster.cluster import Cluster
from tests.cluster.fixtures import beside
from tests.scale.services import Postgres, Redis
from tests.scale.spread import Spread

PODS = 40
SMALL = {"memory_mb": 128, "disk_mb": 64}


def named(program, below):
    return {pid for pid in descendants(below) if Path(f"/proc/{pid}/comm").read_text().strip() == program}


def pods():
    """Real Pods under runc, on the two machines of the test cluster."""
    with ExitStack() as running:
        cluster = running.enter_context(Cluster())
        running.enter_context(beside(cluster))
        services = running.enter_context(Postgres()), running.enter_context(Redis())
        stack = running.enter_context(Spread(*services, RUNTIMES="kubernetes", **cluster.settings()))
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


if __name__ == "__main__":
    pods()
