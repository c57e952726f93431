"""One tenant takes all that it can of everything at once. Others see no error and lose nothing."""

import itertools
import time

import pytest

from benchmarks.hostile import HostileTenant
from benchmarks.installation import Api
from tests.chaos.disk import Disk
from tests.client import eventually
from tests.stack import Stack

DISK_MB = 8192
# What shows that each kind of load reached its limit.
LIMITS_MET = {
    "disk": "ENOSPC",
    "memory": "out_of_memory",
    "forks": "timed_out",
    "cpu": "shell_busy",
    "output": "timed_out",
    "holds": "queued",
    "waits": "429, cancelled",
    "uploads": "deleted",
}


def limits_not_met(hostile):
    return {
        load: hostile.outcomes[load] for load, end in LIMITS_MET.items() if not hostile.outcomes[load][end]
    }


def work_a_round(session, number):
    """What an agent does, in a session that must keep its memory and its files."""
    assert session.sh("((++count)); echo $count | tee -a counted; sync counted", shell="s") == str(number)
    assert session.request("PUT", f"/files?path=/output/{number}", content=str(number)).is_success
    (artifact,) = session.publish(paths=[str(number)])["artifacts"]
    assert artifact["size"] == len(str(number))


def start_and_wake_a_session(client):
    session = client.session(wait_seconds=100)
    session.sh("kept=yes", shell="s")
    session.suspend()
    assert session.sh("echo $kept", shell="s") == "yes"
    assert session.ok("DELETE")["state"] == "ended"


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("seconds", "open_requests"), [(0, 32), pytest.param(300, 512, marks=pytest.mark.soak)]
)
def test_an_honest_tenant_is_unharmed(seconds, open_requests):
    with (
        Disk(DISK_MB) as disk,
        Stack(disk.path / "data", CAPACITY_CPUS=16, MAX_OPEN_REQUESTS=open_requests) as stack,
    ):
        honest, newcomer, other = (stack.member(stack.tenant()) for _ in range(3))
        session, rounds = honest.session(), itertools.count(1)
        with HostileTenant(
            Api(stack.port, other.token), disk_mb=DISK_MB, waits=4 * open_requests, keeps_files=True
        ) as hostile:
            deadline = time.monotonic() + seconds

            def worked_until_each_limit_was_met():
                work_a_round(session, next(rounds))
                return not limits_not_met(hostile)

            try:
                eventually(worked_until_each_limit_was_met, 240)
            finally:
                print(hostile.outcomes)
            start_and_wake_a_session(newcomer)
            while time.monotonic() < deadline:
                for _ in range(5):
                    work_a_round(session, next(rounds))
                start_and_wake_a_session(newcomer)
            work_a_round(session, last := next(rounds))
        assert session.sh("cat counted").split() == [str(number) for number in range(1, last + 1)]
        assert "Traceback" not in stack.log
