import pytest

from tests.client import eventually

FAMILY = """
setsid python3 -m http.server 8123 >/dev/null 2>&1 &
(env -i setsid /bin/sh -c 'trap "" TERM; while :; do sleep 701; done' &)
sudo sleep 702 &
sleep 703
echo went on
"""
PORT_IS_FREE = "python3 -c \"import socket; socket.create_server(('', 8123))\""


@pytest.mark.parametrize("shell", [None, "main"])
def test_a_timeout_ends_every_descendant(session, shell):
    session.sh("sleep 800 &", shell=shell)
    command = session.start(FAMILY, timeout_seconds=8, shell=shell)
    session.sh("until curl -so /dev/null localhost:8123; do sleep 0.1; done", timeout_seconds=8)
    done = session.wait(command)
    assert (done["state"], done["exit_code"], done["stdout"]) == ("timed_out", None, "")
    assert session.sh("ps -eo args | grep -E '^(sleep|python3 -m|/bin/sh)'") == "sleep 800"
    session.sh(PORT_IS_FREE)


def test_cancel_lets_a_program_clean_up_and_the_state_is_final(session):
    command = session.start("trap 'echo bye; exit 1' TERM; echo ready; sleep 600 & wait")
    path = f"/commands/{command['id']}"
    eventually(lambda: session.ok("GET", path)["stdout"])
    session.suspend()
    cancelled = session.ok("POST", f"{path}/cancel")
    assert (cancelled["state"], cancelled["stdout"]) == ("cancelled", "ready\nbye\n")
    assert session.ok("POST", f"{path}/cancel") == cancelled
    done = session.run("true")
    assert session.ok("POST", f"/commands/{done['id']}/cancel")["state"] == "exited"


def test_a_timeout_survives_suspension_and_a_new_node(stack, session):
    command = session.start("sleep 600", timeout_seconds=5)
    session.suspend()
    session.ok("POST", "/resume")
    stack.kill("node")
    assert session.wait(command)["state"] == "timed_out"
