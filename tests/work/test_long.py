import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client import eventually, refusal
from tests.stack import Stack

MOST = 4 * 1024 * 1024
AWKWARD = 'it\'s "quoted" $HOME `id` \\ é \x01\t\n'
SCRIPTS_KEPT = "find /run/stockade -name 'script-*' -size +0 | wc -l"


def writing(size, filling=AWKWARD, then=""):
    """A command of exactly this size that writes a file and prints its digest, and that digest."""
    head, tail = "cat > file <<'END'\n", f"\nEND\nsha256sum < file | cut -c-64; {then}"
    room = size - len(head) - len(tail)
    content = (filling * (room // len(filling.encode()))).encode().ljust(room, b"x")
    return head + content.decode() + tail, hashlib.sha256(content + b"\n").hexdigest()


@pytest.mark.parametrize("shell", [None, "main"])
def test_a_here_document_runs_with_its_own_input_and_exit_code(session, shell):
    # The first is short, but too long for a frame once it is JSON.
    for size, filling in ((100_000, "\x01"), (300_000, AWKWARD), (MOST, AWKWARD)):
        command, digest = writing(size, filling, then="declare x=$X$PWD; cat; (exit 3)")
        done = session.run(command, shell=shell, stdin="input", cwd="/tmp", env={"X": str(size)})
        assert (done["stdout"], done["stderr"], done["exit_code"]) == (f"{digest}\ninput", "", 3)
        assert session.sh("echo $x", shell=shell) == (f"{size}/tmp" if shell else "")
    assert session.sh("ls /run/stockade | grep -c ^script- || true") == "0"


def test_a_long_command_behaves_as_a_short_one(session):
    padding = f"#{'x' * 200_000}\n"
    assert session.sh(f"{padding}echo $0 $LINENO $(id -un)", user="root") == "/bin/bash 2 root"
    assert session.run(f"{padding}if then")["exit_code"] == 2
    for program in ("bash", "/bin/sh"):
        assert session.run(argv=[program, "-euc", f"{padding}echo $0 $1", "a", "b"])["stdout"] == "a b\n"
    refused = session.request("POST", "/commands", json={"command": padding, "cwd": "/no", "shell": "s"})
    assert refusal(refused) == (422, "bad_cwd")

    running = session.start(f"{padding}x=kept; echo began; sleep 600; x=changed", shell="s")
    eventually(lambda: session.ok("GET", f"/commands/{running['id']}")["stdout"])
    # It holds no room in the guest's small folder while it runs.
    assert session.sh(SCRIPTS_KEPT) == "0"
    assert session.ok("POST", f"/commands/{running['id']}/cancel")["state"] == "cancelled"
    assert session.sh("echo $x", shell="s") == "kept"


def test_a_repeated_long_command_runs_once(session):
    body = {"command": f"echo x >> count #{'x' * 1_000_000}"}
    with ThreadPoolExecutor(4) as threads:
        replies = list(
            threads.map(
                lambda _: session.request("POST", "/commands", json=body, headers={"Idempotency-Key": "k"}),
                range(4),
            )
        )
    assert {(reply.status_code, reply.json()["id"]) for reply in replies} == {(201, replies[0].json()["id"])}
    assert session.sh("cat count") == "x"


def test_the_body_has_room_for_any_text_and_for_nothing_else(owner, session):
    command, digest = writing(MOST, "\x01")
    assert session.sh(command) == digest
    nested = json.dumps({"argv": [[]] * 1_000_000}).encode()
    for path in (f"/api/v1{session.path}/commands", "/mcp"):
        assert refusal(owner.post(owner.url + path, content=nested)) == (413, "body_too_large")
    assert refusal(session.request("PATCH", json={"name": command[:1_000_000]})) == (413, "body_too_large")


def test_many_long_commands_at_once_and_through_suspensions(session):
    with ThreadPoolExecutor(12) as threads:
        command = f"read line #{'x' * (MOST - 100)}"
        starting = [threads.submit(session.start, command, stdin=True) for _ in range(12)]
        eventually(lambda: any(each.done() for each in starting))
        session.ok("POST", "/suspend")
        started = [each.result() for each in starting]
    for each in started:
        session.ok("POST", f"/commands/{each['id']}/stdin", text="\n")
        assert session.wait(each)["exit_code"] == 0
    assert session.sh(SCRIPTS_KEPT) == "0"


@pytest.mark.soak
@pytest.mark.timeout(400)
@pytest.mark.parametrize("driver", ["docker", "microvm"])
def test_other_runtime_classes_take_long_commands_and_give_notices(docker_engine, driver):
    settings = {"DOCKER_HOST": docker_engine, "MICROVM_EMULATION": 1, "AGENT_TIMEOUT_SECONDS": 120}
    with Stack(RUNTIMES=f"gvisor,{driver}", **settings) as stack:
        owner = stack.member(stack.tenant(runtime_classes=[stack.runtime_class(driver)]))
        session = owner.session(wait_seconds=200, limits={"memory_mb": 256})
        command, digest = writing(MOST, then="cat; exit")
        for shell in (None, "s"):
            assert session.sh(command, shell=shell, stdin="input") == f"{digest}\ninput"
        assert [notice["kind"] for notice in session.run("true", shell="s")["notices"]] == ["shell_reset"]
        session.suspend(memory=False, wait_seconds=200)
        assert [notice["kind"] for notice in session.run("true")["notices"]] == ["memory_lost"]
        assert "Traceback" not in stack.log
