"""Many sessions at once: idle, suspended and resuming."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from benchmarks import usage
from benchmarks.bare import BareRunsc
from benchmarks.environment import Environment, Rows, peer
from benchmarks.installation import Api, is_idle, temporary, wait_until
from benchmarks.sampling import Burst, Series, Step, Target, interleave, measurement, row
from benchmarks.terminals import ECHOING, Viewer

Outcome = TypeVar("Outcome")

# Small, since the host keeps disk free for a snapshot of all the memory that each may use.
SMALL = {"memory_mb": 256}
IDLE_SECONDS, KEY_SECONDS = 60, 0.02


def _create_many(api: Api, count: int, make: Callable[[Api], Outcome]) -> list[Outcome]:
    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(lambda _: make(api.another()), range(count)))


def _session_with_shell(api: Api) -> str:
    session = api.session(limits=SMALL)
    screen = f"{session}/terminals/{api('POST', f'{session}/terminals')['id']}/screen"
    wait_until(lambda: "$" in "".join(api("GET", screen)["lines"]))
    return session


def _suspended_session(api: Api) -> str:
    session = api.session(limits=SMALL)
    api("POST", f"{session}/suspend")
    return session


def _percent_of_a_core(pids: set[int], seconds: float) -> float:
    before, began = usage.cpu_seconds(pids), time.monotonic()
    time.sleep(seconds)
    return 100 * (usage.cpu_seconds(pids) - before) / (time.monotonic() - began)


def idle(env: Environment) -> Rows:
    """Includes web, the worker, the node and the spares."""
    api, count, seconds = env.api, env.count(100), env.count(IDLE_SECONDS)
    with asyncio.Runner() as runner, ExitStack() as running:
        bare = [BareRunsc(env.installation.layout) for _ in range(env.count(10))]
        for each in bare:
            running.callback(lambda each=each: runner.run(each.remove()))  # type: ignore[misc]
            runner.run(each.boot())
        time.sleep(2)
        pids = {pid for each in bare for pid in each.pids()}
        bare_cpu = measurement(
            "Bare runsc, scaled to as many", _percent_of_a_core(pids, seconds / 6) * count / len(bare)
        )
        bare_memory = measurement("Bare runsc", usage.memory_mib(pids) / len(bare))
    assert env.installation.process
    top = {env.installation.process.pid}
    empty = usage.memory_mib(usage.descendants(top))
    _create_many(api, count, _session_with_shell)
    wait_until(lambda: all(map(is_idle, api("GET", "/sessions?state=running")["items"])), pause=2)
    pids = usage.descendants(top)
    cpu = measurement(f"CPU of {count} idle sessions and Stockade", _percent_of_a_core(pids, seconds))
    memory = measurement(f"Memory of each of {count} idle sessions", (usage.memory_mib(pids) - empty) / count)
    return [
        row(memory, bare_memory, Target("most p50", 35), unit="MiB", separate_first=False),
        row(cpu, bare_cpu, Target("most p50", 10), unit="% of a core", separate_first=False),
    ]


def asleep(env: Environment) -> Rows:
    """The small set is in a second installation, so that measurements of the two can be interleaved."""
    layout, few, many = env.installation.layout, env.count(10), env.count(1000)
    small = env.cleanup.enter_context(temporary(layout.data.parent, layout.images))
    listing, waking, held = [], [], 0
    for api, count in ((env.api, many), (small.member, few)):
        sessions = _create_many(api, count, _suspended_session)
        held += usage.count_host_resources({path.rpartition("/")[2].replace("-", "") for path in sessions})
        # A page of the same length from each.
        listing.append(
            Series(f"List, among {count} suspended", partial(api, "GET", f"/sessions?limit={few}"))
        )
        wake, suspend = (
            partial(api.run, sessions[0], "up", argv=["echo", "up"]),
            partial(api, "POST", f"{sessions[0]}/suspend"),
        )
        waking.append(Series(f"Resume, among {count} suspended", wake, after=suspend))
    interleave(env.count(100), *listing)
    interleave(env.count(20), *waking)
    traces = measurement(f"Processes, mounts and loop devices of {many} suspended", held)
    return [
        row(traces, None, Target("most p50", 0), unit="", separate_first=False),
        *(row(own, other, Target("ratio", 1.2)) for own, other in (listing, waking)),
    ]


def storm(env: Environment) -> Rows:
    api = env.api
    sessions = _create_many(api, count := env.count(20), _session_with_shell)
    viewer = Viewer(env.cleanup.enter_context(api.viewer(api.session(), ECHOING)))
    keys = Series(f"Echo while {count} resume at once", viewer.echo, partial(time.sleep, KEY_SECONDS))

    def suspend_all() -> None:
        for session in sessions:
            api("POST", f"{session}/suspend")
        env.installation.wait_for_spares()
        viewer.echo()

    works: list[Step] = [partial(api.another().run, each, "up", argv=["echo", "up"]) for each in sessions]
    wakes = Burst(f"Each of {count} resumed at once", works)

    def type_during(work: Step, typing: Series) -> None:
        with ThreadPoolExecutor(1) as thread:
            working = thread.submit(work)
            while not working.done():
                typing.take()
        working.result()

    run = env.cleanup.enter_context(asyncio.Runner()).run
    bare = [BareRunsc(env.installation.layout, SMALL["memory_mb"]) for _ in sessions]
    for each in bare:
        env.cleanup.callback(lambda each=each: run(each.remove()))  # type: ignore[misc]
        run(each.boot())
        run(each.suspend())
    restores = Series(f"{count} bare restores at once", per_round=count)

    async def restore(sandbox: BareRunsc, began: float) -> None:
        await sandbox.restore_and_echo()
        restores.samples.append((time.perf_counter() - began) * 1000)

    async def restore_all() -> None:
        await asyncio.gather(*(restore(each, time.perf_counter()) for each in bare))

    for _ in range(env.count(3) + 1):
        suspend_all()
        type_during(wakes.take, keys)
        # The typing takes CPU, so the baseline has it too.
        type_during(lambda: run(restore_all()), replace(keys, samples=[], errors=[]))
        for each in bare:
            run(each.suspend())
    return [
        row(keys, None, Target("most p95", 50), separate_first=False),
        row(wakes, restores, Target("ratio", 1.2)),
    ]


def throughput(env: Environment) -> Rows:
    """Each session has a client that repeats `true`. A sample is a round's time, for each command."""
    api, count, each_sends = env.api, env.count(50), env.count(10)
    threads = env.cleanup.enter_context(ThreadPoolExecutor(count))

    def rounds(name: str, clients: list[Step]) -> Series:
        return Series(
            name, lambda: list(threads.map(lambda send: [send() for _ in range(each_sends)], clients))
        )

    sessions = _create_many(api, count, lambda client: client.session(limits=SMALL))
    own = rounds(
        f"Time for each command, over {count} sessions",
        [partial(api.another().run, session, argv=["true"]) for session in sessions],
    )
    docker = peer(
        lambda: rounds(
            "Docker's exec_run", [partial(env.docker.executor(env.cleanup), "true") for _ in sessions]
        )
    )
    env.installation.wait_for_spares()
    interleave(env.count(3), own, docker)
    for series in (own, docker):
        if isinstance(series, Series):
            series.samples = [sample / (count * each_sends) for sample in series.samples]
    return [row(own, docker, Target("ratio", 0.25))]
