"""Many sessions at once: idle, asleep and waking."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from benchmarks import usage
from benchmarks.bare import Bare
from benchmarks.environment import Rows, Setting
from benchmarks.figures import Mark, Series, in_turns, reading, row
from benchmarks.installation import Api, is_resting, temporary, until
from benchmarks.terminals import ECHOING, Viewer

Outcome = TypeVar("Outcome")

# Small, since the host keeps disk free for a snapshot of all the memory that each may use.
SMALL = {"memory_mb": 256}
IDLE_SECONDS, KEY_SECONDS = 60, 0.02


def _many(api: Api, count: int, make: Callable[[Api], Outcome]) -> list[Outcome]:
    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(lambda _: make(Api(api.port, api.token)), range(count)))


def _with_a_shell(api: Api) -> str:
    session = api.session(limits=SMALL)
    screen = f"{session}/terminals/{api('POST', f'{session}/terminals')['id']}/screen"
    until(lambda: "$" in "".join(api("GET", screen)["lines"]))
    return session


def _asleep(api: Api) -> str:
    session = api.session(limits=SMALL)
    api("POST", f"{session}/suspend")
    return session


def _percent_of_a_core(pids: set[int], seconds: float) -> float:
    before, began = usage.cpu_seconds(pids), time.monotonic()
    time.sleep(seconds)
    return 100 * (usage.cpu_seconds(pids) - before) / (time.monotonic() - began)


def idle(setting: Setting) -> Rows:
    """Web, the worker, the node and the spares are counted in."""
    api, count, seconds = setting.api, setting.count(100), setting.count(IDLE_SECONDS)
    with asyncio.Runner() as runner, ExitStack() as running:
        bare = [Bare(setting.installation.layout) for _ in range(setting.count(10))]
        for each in bare:
            running.callback(lambda each=each: runner.run(each.remove()))  # type: ignore[misc]
            runner.run(each.boot())
        time.sleep(2)
        pids = {pid for each in bare for pid in each.pids()}
        bare_cpu = reading(
            "Bare runsc, scaled to as many", _percent_of_a_core(pids, seconds / 6) * count / len(bare)
        )
        bare_memory = reading("Bare runsc", usage.memory_mib(pids) / len(bare))
    assert setting.installation.process
    top = {setting.installation.process.pid}
    empty = usage.memory_mib(usage.descendants(top))
    _many(api, count, _with_a_shell)
    until(lambda: all(map(is_resting, api("GET", "/sessions?state=running")["items"])), pause=2)
    pids = usage.descendants(top)
    cpu = reading(f"CPU of {count} idle sessions and Stockade", _percent_of_a_core(pids, seconds))
    memory = reading(f"Memory of each of {count} idle sessions", (usage.memory_mib(pids) - empty) / count)
    return [
        row(memory, bare_memory, Mark("most p50", 35), unit="MiB", first_apart=False),
        row(cpu, bare_cpu, Mark("most p50", 10), unit="% of a core", first_apart=False),
    ]


def asleep(setting: Setting) -> Rows:
    """The few are in a second installation, so that the two can be measured in turns."""
    layout, few, many = setting.installation.layout, setting.count(10), setting.count(1000)
    small = setting.cleanup.enter_context(temporary(layout.data.parent, layout.images))
    listing, waking, held = [], [], 0
    for api, count in ((setting.api, many), (small.member, few)):
        sessions = _many(api, count, _asleep)
        held += usage.traces_of({path.rpartition("/")[2].replace("-", "") for path in sessions})
        # A page of the same length from each.
        listing.append(
            Series(f"List, among {count} suspended", partial(api, "GET", f"/sessions?limit={few}"))
        )
        wake, suspend = (
            partial(api.run, sessions[0], "up", argv=["echo", "up"]),
            partial(api, "POST", f"{sessions[0]}/suspend"),
        )
        waking.append(Series(f"Resume, among {count} suspended", wake, after=suspend))
    in_turns(setting.count(100), *listing)
    in_turns(setting.count(20), *waking)
    traces = reading(f"Processes, mounts and loop devices of {many} suspended", held)
    return [
        row(traces, None, Mark("most p50", 0), unit="", first_apart=False),
        *(row(own, other, Mark("ratio", 1.2)) for own, other in (listing, waking)),
    ]


def storm(setting: Setting) -> Rows:
    api = setting.api
    sessions = _many(api, count := setting.count(20), _with_a_shell)
    viewer = Viewer(setting.cleanup.enter_context(api.viewer(api.session(), ECHOING)))
    keys = Series(f"Echo while {count} resume at once", viewer.echo, partial(time.sleep, KEY_SECONDS))
    wakes = Series(f"Each of {count} resumed at once")

    def wake(session: str) -> None:
        work = partial(Api(api.port, api.token).run, session, "up", argv=["echo", "up"])
        Series("", work, samples=wakes.samples, errors=wakes.errors).take()

    for _ in range(setting.count(3)):
        for session in sessions:
            api("POST", f"{session}/suspend")
        setting.installation.until_quiet()
        viewer.echo()
        threads = [threading.Thread(target=wake, args=[session]) for session in sessions]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            keys.take()
    return [row(keys, None, Mark("most p95", 50), first_apart=False), row(wakes, first_apart=False)]
