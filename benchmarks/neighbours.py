"""An honest tenant's commands, on a quiet host and beside a hostile tenant."""

import time
from functools import partial

from benchmarks.environment import Environment, Rows
from benchmarks.hostile import HostileTenant
from benchmarks.sampling import Series, Target, row

ROUNDS, ROUND_SECONDS, WARM_UP_SECONDS, PAUSE_SECONDS = 3, 30, 5, 0.1


def _sample(series: Series, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        series.take()


def neighbours(env: Environment) -> Rows:
    operator = env.installation.operator
    honest, hostile = map(env.installation.new_member, ("honest", "hostile"))
    # The other benchmarks lift the host's capacity, and the hostile tenant would fill that.
    operator("PATCH", "/capacity", cpus=8 * operator("GET", "/capacity")["host_cores"])
    env.cleanup.callback(operator, "PATCH", "/capacity", cpus=None)
    env.cleanup.callback(honest.delete_all)
    run, pause = partial(honest.run, honest.session(), argv=["true"]), partial(time.sleep, PAUSE_SECONDS)
    loaded, quiet = Series("`true` beside a hostile tenant", run, pause), Series("A quiet host", run, pause)
    for _ in range(env.count(ROUNDS)):
        env.installation.wait_for_spares()
        _sample(quiet, env.count(ROUND_SECONDS) / 2)
        with HostileTenant(hostile, disk_mb=1024, waits=2000, keeps_files=False):
            time.sleep(WARM_UP_SECONDS)
            _sample(loaded, env.count(ROUND_SECONDS))
    return [row(loaded, quiet, Target("ratio p95", 3))]
