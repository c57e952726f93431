"""The cost of checkpoints, forks and templates, on a session with a large project."""

import asyncio
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.bare import BareRunsc
from benchmarks.environment import Environment, Rows
from benchmarks.installation import Api
from benchmarks.sampling import Series, Target, interleave, measurement, row
from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.storage import pool

PROJECT_MIB, FILES_PER_MIB, FORKS = 1024, 4, 10

_PROJECT = """
mkdir /workspace/project && cd /workspace/project && head -c {mib}M /dev/urandom | split -a4 -b {kib}K
"""
_EDIT = "date >> /workspace/project/xaaaa"
# Measures a pause as the session's own programs feel it.
_TICKER = """
import time
last = time.time()
while True:
    time.sleep(0.005)
    last, gap = time.time(), time.time() - last
    if gap > 0.01:
        with open("/dev/shm/gaps", "a") as gaps:
            print(gap * 1000, file=gaps)
"""
_START_TICKER = f"setsid python3 -c {shlex.quote(_TICKER)} &>/dev/null & echo $! > /tmp/ticker"
_STOP_TICKER = "kill $(cat /tmp/ticker)"


def _pooled_mib(env: Environment) -> float:
    mount_point = pool.Pool(env.installation.layout.node).mount_point
    return (shutil.disk_usage(mount_point).used - allocated_bytes(mount_point / "balloon")) / MIB


def _stored_mib(env: Environment) -> float:
    """Volumes, and all else that the node keeps. Shared blocks and hard links count once."""
    subprocess.run(["sync"], check=True)
    argv = ["du", "-sxm", f"--exclude={pool.FILE}", str(env.installation.layout.node)]
    return _pooled_mib(env) + int(subprocess.run(argv, capture_output=True, check=False).stdout.split()[0])


def copies(env: Environment) -> Rows:
    api, session = env.api, env.api.session()
    run = env.cleanup.enter_context(asyncio.Runner()).run
    bare = [BareRunsc(env.installation.layout) for _ in range(env.count(FORKS))]
    for each in bare:
        env.cleanup.callback(lambda each=each: run(each.remove()))  # type: ignore[misc]
        run(each.boot())
    for each in bare[1:]:
        run(each.suspend())

    def in_both(script: str) -> None:
        api.run(session, command=script)
        run(bare[0].run(["bash", "-c", script]))

    api("POST", f"{session}/terminals")
    in_both(_PROJECT.format(mib=env.count(PROJECT_MIB), kib=1024 // FILES_PER_MIB))
    in_both(_START_TICKER)
    rows = _checkpoints(env, session, Series("Bare runsc checkpoint", lambda: run(bare[0].checkpoint())))
    in_both(_STOP_TICKER)
    run(bare[0].suspend())

    async def restore(sandboxes: list[BareRunsc]) -> None:
        await asyncio.gather(*(each.restore_and_echo() for each in sandboxes))

    def restoring(name: str, sandboxes: list[BareRunsc]) -> Series:
        return Series(
            name, lambda: run(restore(sandboxes)), after=lambda: [run(each.suspend()) for each in sandboxes]
        )

    one, many = restoring("Bare runsc restore", bare[:1]), restoring(f"{len(bare)} bare restores", bare)
    return rows + _forks(env, session, len(bare), one, many)


def _checkpoints(env: Environment, session: str, baseline: Series) -> Rows:
    api, paused, stored = (
        env.api,
        Series("A checkpoint's pause"),
        Series("Disk for an edit and its checkpoint"),
    )
    used = [_pooled_mib(env)]

    def note() -> None:
        paused.samples.append(float(api.run(session, command="sleep 0.1; sort -g /dev/shm/gaps | tail -1")))
        used.append(_pooled_mib(env))
        stored.samples.append(used[-1] - used[-2])

    taking = Series(
        "A checkpoint, until its reply",
        partial(api, "POST", f"{session}/checkpoints"),
        partial(api.run, session, command=f"{_EDIT}; sleep 0.5; : > /dev/shm/gaps"),
        note,
    )
    env.installation.wait_for_spares()
    interleave(env.count(10), taking, baseline)
    return [
        row(paused, baseline, Target("ratio", 1.5)),
        row(taking, baseline),
        row(stored, target=Target("most p95", 50), unit="MiB"),
    ]


def _forks(env: Environment, session: str, count: int, one: Series, many: Series) -> Rows:
    api, made = env.api, list[str]()
    checkpoint = api("POST", f"{session}/checkpoints")["id"]
    api("POST", "/templates", name="project", checkpoint=checkpoint)
    threads = env.cleanup.enter_context(ThreadPoolExecutor(count))
    clients = [api.another() for _ in range(count)]

    def echo(client: Api, copy: str) -> None:
        client.run(copy, "up", argv=["echo", "up"])

    def fork(**fields: object) -> None:
        made[:] = (f"/sessions/{each['id']}" for each in api("POST", f"{session}/forks", **fields)["items"])
        list(threads.map(echo, clients, made))

    def from_template() -> None:
        made[:] = [api.session(template="project")]
        echo(api, made[0])

    def delete() -> None:
        for copy in made:
            if not api("GET", f"{copy}/terminals")["items"][0]["state"] == "running":
                raise RuntimeError("The copy began without its memory.")
            api("DELETE", copy)

    single = [
        Series("Fork of a checkpoint to first output", partial(fork, checkpoint=checkpoint), after=delete),
        Series("Template to first output", from_template, after=delete),
        Series("Fork of a running session to first output", fork, after=delete),
    ]
    interleave(env.count(10), *single, one)
    several = Series(f"{count} forks of a running session", partial(fork, count=count), after=delete)
    from_saved = Series(
        f"{count} forks of a checkpoint", partial(fork, count=count, checkpoint=checkpoint), after=delete
    )
    interleave(env.count(5), from_saved, several, many)
    before = _stored_mib(env)
    fork(count=count)
    stored = measurement(f"New disk for {count} forks", _stored_mib(env) - before)
    api("DELETE", "/templates/project")
    return [
        *(row(each, one, Target("ratio", 1.5)) for each in single),
        *(row(each, many, Target("ratio", 1.3)) for each in (from_saved, several)),
        row(stored, target=Target("most p50", 2048), unit="MiB", separate_first=False),
    ]
