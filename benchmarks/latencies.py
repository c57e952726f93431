"""The latency of creating a session, running a command and resuming."""

import asyncio
import time
from functools import partial

from benchmarks import peers
from benchmarks.bare import BareRunsc
from benchmarks.environment import Environment, Rows, peer
from benchmarks.installation import is_idle, wait_until
from benchmarks.sampling import Series, Target, interleave, row

# From opening a session's page to the first key.
PAGE_OPEN_SECONDS = 1


def create(env: Environment) -> Rows:
    api, quiet = env.api, env.installation.wait_for_spares

    def creating(name: str, **fields: object) -> Series:
        return Series(
            name, lambda: api.run(api.session(**fields), "up", argv=["echo", "up"]), quiet, api.delete_all
        )

    warm = creating("Create to first output, from a spare")
    # No spare has these limits.
    cold = creating("Create to first output, cold", limits={"processes": 511})
    docker = peer(lambda: Series("docker run --rm", partial(env.docker.run, "echo", "up"), quiet))
    interleave(env.count(20), warm, cold, docker)
    return [row(warm, docker, Target("ratio", 0.25)), row(cold, docker)]


def commands(env: Environment) -> Rows:
    run = partial(env.api.run, env.api.session())
    argv, shell = (
        Series("`true` as argv", partial(run, argv=["true"])),
        Series("`true` in a persistent shell", partial(run, command="true", shell="s")),
    )
    docker = peer(lambda: Series("Docker's exec_run", env.docker.executor(env.cleanup)))
    swerex = peer(lambda: Series("SWE-ReX's run_in_session", peers.swerex(env.cleanup)))
    env.installation.wait_for_spares()
    interleave(env.count(150), argv, docker, shell, swerex)
    return [row(argv, docker, Target("ratio", 0.3)), row(shell, swerex, Target("ratio", 0.1))]


def resume(env: Environment) -> Rows:
    api, session = env.api, env.api.session()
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

    run, bare = env.cleanup.enter_context(asyncio.Runner()).run, BareRunsc(env.installation.layout)
    env.cleanup.callback(lambda: run(bare.remove()))
    run(bare.boot())
    run(bare.suspend())
    baseline = Series(
        "Bare runsc restore", lambda: run(bare.restore_and_echo()), after=lambda: run(bare.suspend())
    )
    cold = Series("Resume to first output", wake, suspend, require_memory)
    warm = Series("Resume, its page opened first", wake, open_page, require_memory)
    env.installation.wait_for_spares()
    interleave(env.count(20), cold, baseline, warm)
    return [row(cold, baseline, Target("ratio", 1.3)), row(warm, baseline, Target("ratio", 0.7))]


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
