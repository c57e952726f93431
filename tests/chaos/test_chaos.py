"""No acknowledged write is lost, no session is stuck, nothing is orphaned, and usage equals reality."""

import itertools
import os

import pytest

from tests.chaos.disk import Disk
from tests.chaos.storm import OPERATIONS, Storm
from tests.stack import Stack

SEED = int(os.environ.get("CHAOS_SEED", "1"))
PROCESSES = ("node", "web", "worker")


@pytest.fixture
def storm():
    with Disk(2048) as disk, Stack(data=disk.path / "data", MIN_FREE_DISK_MB=64) as stack:
        storm = Storm(stack, disk, SEED)
        yield storm
        print(
            dict(storm.faults),
            *storm.refusals,
            *(line[-300:] for line in stack.log.splitlines()[-40:]),
            sep="\n",
        )


@pytest.mark.timeout(400)
def test_a_short_storm(storm):
    for operation in ("suspend", "resume", "delete"):
        assert storm.crash_at_step("node", operation, storm.chance.randint(1, 3))
    assert storm.crash_at_step("node", "rollback", storm.chance.randint(5, 20))
    assert storm.crash_at_step("web", "start", 2)
    assert storm.crash_at_step("web", "fork", storm.chance.randint(2, 5))
    storm.kill_at_random("worker")
    storm.fill_the_disk()
    storm.cut_the_power()
    storm.finish()


@pytest.mark.soak
@pytest.mark.timeout(4 * 3600)
def test_every_step_and_200_faults(storm):
    for process, operation in [*itertools.product(("node", "web"), OPERATIONS), ("worker", "publish")]:
        step = 1
        while storm.crash_at_step(process, operation, step):
            # Erasing a folder is many steps of one kind.
            step += 1 if step < 20 else step // 4
        assert step > 1
    for _ in range(5):
        storm.fill_the_disk()
        storm.cut_the_power()
        storm.cut_the_power()
    while storm.faults.total() < 200 or storm.faults["at random"] < 30:
        storm.kill_at_random(storm.chance.choice(PROCESSES))
    storm.finish()
