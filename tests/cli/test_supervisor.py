"""Each case runs twice: with children started directly, and through the root helper that sudo starts."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.cli.support import ROOT, eventually, is_running, write_program

STEADY = "touch ready; exec sleep 600"
# Like the real one, it passes on none of the caller's variables.
SUDO = 'shift; exec env -i PATH=/usr/bin:/bin "$@"'


class Supervised:
    def __init__(self, folder, route, scripts, sudo=SUDO):
        self.log = folder / "log"
        path = f"{write_program(folder / 'bin/sudo', sudo).parent}:{os.environ['PATH']}"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.cli.supervised", folder, route, *scripts],
                cwd=ROOT,
                env=os.environ | {"PATH": path, "STOCKADE_EXAMPLE": "passed", "UNRELATED": "leaked"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_for(self, text):
        eventually(lambda: text in self.log.read_text())

    def pids(self, name="child0"):
        return [int(pid) for pid in re.findall(rf"started {name} \(pid (\d+)\)", self.log.read_text())]


@pytest.fixture(params=["direct", "helper"])
def supervise(request, tmp_path):
    started = []

    def start(*scripts):
        started.append(Supervised(tmp_path, request.param, scripts))
        return started[-1]

    yield start
    for run in started:
        run.process.terminate()
        run.process.wait()


def test_a_child_that_dies_is_restarted_and_the_others_are_left_alone(supervise):
    run = supervise(STEADY, STEADY)
    run.wait_for("ready")
    os.kill(run.pids()[0], signal.SIGKILL)
    eventually(lambda: len(run.pids()) == 2)
    assert "child0 died (signal 9)" in run.log.read_text()
    assert is_running(run.pids()[1])
    assert len(run.pids("child1")) == 1


def test_restarts_back_off(supervise, tmp_path):
    run = supervise("touch ready; while [ ! -e broken ]; do sleep 0.05; done; exit 3")
    run.wait_for("ready")
    (tmp_path / "broken").touch()
    run.wait_for("in 0.8 s")
    assert "in 0.4 s" in run.log.read_text()


def test_a_child_that_cannot_start_stops_all_with_its_message(supervise):
    run = supervise("exec sleep 600", "echo the port is taken >&2; exit 1")
    assert run.process.wait() != 0
    assert re.search(
        r"the port is taken.*child1 could not start \(exit status 1\)", run.log.read_text(), re.S
    )
    assert not is_running(run.pids()[0])


def test_ctrl_c_reaches_only_the_supervisor(supervise, tmp_path):
    traps = "trap 'echo INT >> got' INT; trap 'echo TERM >> got; exit' TERM"
    run = supervise(f"{traps}; touch ready; while :; do sleep 0.05; done")
    run.wait_for("ready")
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.process.wait() == 0
    assert (tmp_path / "got").read_text() == "TERM\n"


def test_a_child_that_ignores_sigterm_is_killed(supervise):
    run = supervise(f"trap '' TERM; {STEADY}")
    run.wait_for("ready")
    run.process.terminate()
    assert run.process.wait() == 0
    assert not is_running(run.pids()[0])


def test_children_exit_when_the_supervisor_is_killed(supervise):
    run = supervise(STEADY)
    run.wait_for("ready")
    run.process.kill()
    eventually(lambda: not is_running(run.pids()[0]))


def test_root_gets_the_settings_and_no_other_variable(tmp_path):
    script = 'echo "<$STOCKADE_EXAMPLE,$UNRELATED,$PYTHONDONTWRITEBYTECODE>"'
    run = Supervised(tmp_path, "helper", [script])
    run.process.wait()
    assert "<passed,,1>" in run.log.read_text()


def test_a_refusal_by_sudo_is_explained(tmp_path):
    run = Supervised(tmp_path, "helper", [STEADY], sudo="exit 1")
    assert run.process.wait() != 0
    assert "sudo did not start the node" in run.log.read_text()
