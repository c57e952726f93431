"""The latency of creating a session, running a command and resuming."""

import asyncio
import itertools
import time
from functools import partial

from benchmarks import peers
from benchmarks.bare import LIMITS, BareRunsc
from benchmarks.environment import Environment, Rows, peer
from benchmarks.installation import Api, is_idle, wait_until
from benchmarks.sampling import Burst, Series, Step, Target, interleave, row

# From opening a session's page to the first key.
PAGE_OPEN_SECONDS = 1
BURST, BETWEEN_BURSTS_SECONDS = 10, 5
IN_USE_MIB = 1024
# Random, since pages of zeros would cost nothing to save.
_HOLD_MEMORY = """
setsid python3 -c '
import os, time
held = [os.urandom(2**20) for _ in range({mib})]
open("/dev/shm/held", "w").close()
time.sleep(10**6)
' &>/dev/null &
until [ -e /dev/shm/held ]; do sleep 0.1; done
"""


def create(env: Environment) -> Rows:
    api, quiet = env.api, env.installation.wait_for_spares
    upload = api("POST", "/uploads?name=data.csv", b"1,2\n" * 25_000)["id"]

    def first_output(client: Api, **fields: object) -> None:
        client.run(client.session(**fields), "up", argv=["echo", "up"])

    def creating(name: str, **fields: object) -> Series:
        return Series(
            f"Create to first output, {name}", partial(first_output, api, **fields), quiet, api.delete_all
        )

    warm = creating("from a spare")
    sizes_mb = itertools.count(1100)
    others = [
        creating(
            "with other limits", limits={"cpus": 2, "memory_mb": 2048, "disk_mb": 4096, "processes": 400}
        ),
        creating("with an input", inputs=[upload]),
        # Spares follow demand, so only this one always boots.
        Series(
            "Create to first output, with limits never used before",
            lambda: first_output(api, limits={"memory_mb": next(sizes_mb)}),
            quiet,
            api.delete_all,
        ),
    ]
    docker = peer(lambda: Series("docker run --rm", partial(env.docker.run, "echo", "up"), quiet))
    interleave(env.count(20), warm, *others, docker)

    def burst_ends() -> None:
        api.delete_all()
        time.sleep(BETWEEN_BURSTS_SECONDS)

    count = env.count(BURST)
    works: list[Step] = [partial(first_output, api.another()) for _ in range(count)]
    burst = Burst(f"Create to first output, {count} at once", works, quiet, burst_ends)
    many = peer(
        lambda: Burst(f"{count} of docker run", [partial(env.docker.run, "echo", "up")] * count, quiet)
    )
    interleave(env.count(4), burst, many)
    return [
        row(warm, docker, Target("ratio", 0.15)),
        *(row(each, docker, Target("ratio", 0.8)) for each in others),
        row(burst, many, Target("ratio", 0.8)),
    ]


def commands(env: Environment) -> Rows:
    run = partial(env.api.run, env.api.session())
    argv, shell = (
        Series("`true` as argv", partial(run, argv=["true"])),
        Series("`true` in a persistent shell", partial(run, command="true", shell="s")),
    )
    docker = peer(lambda: Series("Docker's exec_run", partial(env.docker.executor(env.cleanup), "true")))
    swerex = peer(lambda: Series("SWE-ReX's run_in_session", peers.swerex(env.cleanup)))
    env.installation.wait_for_spares()
    interleave(env.count(150), argv, docker, shell, swerex)
    return [row(argv, docker, Target("ratio", 0.2)), row(shell, swerex, Target("ratio", 0.1))]


def resume(env: Environment) -> Rows:
    cold, warm, baseline = _wakes(env, "Resume to first output", 0)
    interleave(env.count(20), cold, baseline, warm)
    return [row(cold, baseline, Target("ratio", 1.2)), row(warm, baseline, Target("ratio", 0.7))]


def resume_large(env: Environment) -> Rows:
    mib = env.count(IN_USE_MIB)
    cold, _, baseline = _wakes(env, f"Resume with {mib:,} MiB in use", mib)
    interleave(env.count(5), cold, baseline)
    return [row(cold, baseline, Target("ratio", 1.2))]


def _wakes(env: Environment, name: str, in_use_mib: int) -> tuple[Series, Series, Series]:
    """By a command, by a command after its page was opened, and by bare runsc."""
    memory_mb = LIMITS.memory_mb + in_use_mib
    api, session = env.api, env.api.session(limits={"memory_mb": memory_mb})
    terminal = api("POST", f"{session}/terminals")["id"]
    wait_until(lambda: "$" in "".join(api("GET", f"{session}/terminals/{terminal}/screen")["lines"]))

    def suspend() -> None:
        api("POST", f"{session}/suspend")

    def open_page() -> None:
        suspend()
        with api.viewer(session, terminal=terminal):
            time.sleep(PAGE_OPEN_SECONDS)

    def wake() -> None:
        api.run(session, "up", argv=["echo", "up"])

    def require_memory() -> None:
        if not api("GET", session)["last_resume"]["memory"]:
            raise RuntimeError("It woke without its memory.")
        suspend()

    run, bare = env.cleanup.enter_context(asyncio.Runner()).run, BareRunsc(env.installation.layout, memory_mb)
    env.cleanup.callback(lambda: run(bare.remove()))
    run(bare.boot())
    if in_use_mib:
        api.run(session, command=(hold := _HOLD_MEMORY.format(mib=in_use_mib)))
        run(bare.run(["bash", "-c", hold]))
    run(bare.suspend())
    baseline = Series(
        "Bare runsc restore", lambda: run(bare.restore_and_echo()), after=lambda: run(bare.suspend())
    )
    cold = Series(name, wake, suspend, require_memory)
    warm = Series("Resume, its page opened first", wake, open_page, require_memory)
    env.installation.wait_for_spares()
    return cold, warm, baseline


def frozen(env: Environment) -> Rows:
    api = env.api
    sessions = [api.session() for _ in range(env.count(10))]
    thawing, awake = Series("`true` on a frozen session"), Series("The same, awake")
    for session in sessions:
        api.run(session, argv=["true"])
    for _ in range(env.count(3)):
        for session in sessions:
            wait_until(lambda session=session: is_idle(api("GET", session)), pause=0.5)  # type: ignore[misc]
            for series in (thawing, awake):
                # The same pause before each, or the second would find the processor's caches warmer.
                series.before, series.work = (
                    partial(time.sleep, 0.2),
                    partial(api.run, session, argv=["true"]),
                )
                series.take()
    return [row(thawing, awake, Target("margin", 5))]
