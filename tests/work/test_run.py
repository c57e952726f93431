import base64
from concurrent.futures import ThreadPoolExecutor

from tests.client import eventually, refusal


def test_a_command_gives_its_output_and_exit_code(session):
    done = session.run("echo out; echo err > /dev/stderr; exit 3")
    assert (done["state"], done["exit_code"], done["stdout"], done["stderr"]) == (
        "exited",
        3,
        "out\n",
        "err\n",
    )
    assert (done["stdout_bytes"], done["truncated"], done["generation"]) == (4, False, 1)
    assert session.ok("GET", f"/commands/{done['id']}") == done
    assert session.ok("GET", "/commands")["items"] == [done]
    assert session.run("kill -9 $$")["exit_code"] == 137
    kinds = [event["kind"] for event in session.events()]
    assert kinds[:4] == ["session_created", "session_started", "command_started", "command_finished"]


def test_argv_directory_environment_and_user(owner):
    session = owner.session(env={"A": "session", "B": "session"})
    assert (
        session.sh("echo $PWD $HOME $(id -un) $A $B", env={"B": "own"})
        == "/workspace /home/user user session own"
    )
    assert session.run(argv=["printf", "%s|", "a b", "$(id)", ""])["stdout"] == "a b|$(id)||"
    assert session.sh("pwd; id -u", cwd="../tmp", user="root") == "/tmp\n0"
    assert session.sh("echo fine", env={"PATH": "/nowhere"}) == "fine"
    missing = session.run(argv=["no-such-program"])
    assert (missing["exit_code"], missing["stderr"]) == (127, "no-such-program: No such file or directory\n")
    assert session.sh("yes | head -1; ls /proc/self/fd | xargs") == "y\n0 1 2 3"
    assert session.sh(f"wc -c <<'END'\n{'é' * 60_000}\nEND") == "120001"


def test_bad_requests_name_their_field_and_leave_no_command(session):
    for body, field in [
        ({}, "command"),
        ({"command": "true", "argv": ["true"]}, "command"),
        ({"argv": []}, "argv"),
        ({"command": "x" * (4 * 1024 * 1024 + 1)}, "command"),
        ({"argv": ["bash", "-c", "x" * (4 * 1024 * 1024 + 1)]}, "argv"),
        ({"argv": ["echo", "-c", "x" * 130_000]}, "argv"),
        ({"command": "true", "cwd": "/missing"}, "cwd"),
        ({"command": "true", "cwd": "/root"}, "cwd"),
        ({"command": "true", "env": {"A=B": "c"}}, "env"),
        ({"command": "true", "user": "nobody"}, "user"),
        ({"command": "true", "shell": "a b"}, "shell"),
        ({"command": "true", "timeout_seconds": 0}, "timeout_seconds"),
        ({"command": "true", "wait_seconds": 301}, "wait_seconds"),
        ({"command": "true", "timeout": 5}, "timeout"),
    ]:
        response = session.request("POST", "/commands", json=body)
        assert (response.status_code, response.json()["field"]) == (422, field), body
    assert session.ok("GET", "/commands")["items"] == []


def test_a_background_child_outlives_its_command(session):
    assert session.run("sleep 600 &")["state"] == "exited"
    session.sh("(while echo tick; do echo >> ticks; sleep 0.05; done) &")
    assert session.sh("pgrep -c -f '^sleep 600'") == "1"
    eventually(lambda: int(session.sh("wc -l < ticks")) > 20)
    assert session.sh("echo late > >(sleep 0.01; cat); wait") == "late"


def test_input_is_given_whole_or_a_piece_at_a_time(session):
    assert session.sh("cat") == ""
    assert session.sh("wc -c", stdin="x" * 1_000_000) == "1000000"
    assert session.sh("true", stdin="x" * 1_000_000) == ""
    reading = session.start("od -An -tx1", stdin=True)
    path = f"/commands/{reading['id']}/stdin"
    session.ok("POST", path, text="a")
    session.suspend()
    session.ok("POST", path, base64=base64.b64encode(b"\xff\0").decode(), close=True)
    assert session.wait(reading)["stdout"] == " 61 ff 00\n"
    assert refusal(session.request("POST", path, json={"text": "b"})) == (409, "command_finished")
    closed = session.start("sleep 600")
    assert refusal(session.request("POST", f"/commands/{closed['id']}/stdin", json={})) == (
        409,
        "stdin_closed",
    )


def test_a_repeated_request_runs_once(session):
    def post(command="echo x >> count"):
        return session.request(
            "POST", "/commands", json={"command": command}, headers={"Idempotency-Key": "k"}
        )

    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda _: post(), range(6)))
    assert {(reply.status_code, reply.json()["id"]) for reply in replies} == {(201, replies[0].json()["id"])}
    assert session.sh("cat count") == "x"
    assert refusal(post("echo other")) == (422, "idempotency_key_reused")


def test_the_number_of_running_commands_is_limited(session):
    for _ in range(64):
        session.run(argv=["sleep", "600"], wait_seconds=0)
    response = session.request("POST", "/commands", json={"command": "true"})
    assert refusal(response) == (429, "too_many_commands")
    assert response.headers["Retry-After"]


def test_the_sudo_shim(session):
    assert session.sh("echo in | sudo -E A=1 sh -c 'id -u; cat; echo $A $B $PWD'", env={"B": "2"}) == (
        "0\nin\n1 2 /workspace"
    )
    assert session.sh("sudo sh -c 'exit 7'; echo $?; sudo -u user id -un; sudo -i pwd") == "7\nuser\n/root"
    assert "no user 'bob'" in session.run("sudo -u bob true")["stderr"]
    session.sh("sudo touch /etc/mine")
    session.suspend()
    assert session.sh("sudo ls /etc/mine") == "/etc/mine"
