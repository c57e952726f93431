import subprocess

from tests.client import refusal
from tests.stack import resident_mb

COUNTING = "for i in $(seq 60); do printf '%s \\xf0\\x9f' $i; sleep 0.03; printf '\\x98\\x80\\n'; done"
COUNTED = "".join(f"{number} 😀\n" for number in range(1, 61))


def raw(session, command, **params):
    return session.request("GET", f"/commands/{command['id']}/output", params=params)


def text_of(events, stream="stdout"):
    return "".join(data["text"] for _, name, data in events if name == stream)


def test_raw_output_is_exact_and_text_is_safe(session):
    for script, exact, text in [
        (r"printf 'a\n\n\nb'", b"a\n\n\nb", "a\n\n\nb"),
        (r"printf '\xff\xfe\x00'", b"\xff\xfe\0", "\ufffd\ufffd\\x00"),
        (r"printf '\xf0\x9f'; sleep 0.2; printf '\x98\x80'", "😀".encode(), "😀"),
        (
            r"printf '\e[31mred\e[0m\e]52;c;eA==\a'",
            b"\x1b[31mred\x1b[0m\x1b]52;c;eA==\a",
            r"red\x1b]52;c;eA==\x07",
        ),
    ]:
        done = session.run(script)
        assert (raw(session, done).content, done["stdout"]) == (exact, text)
        with session.stream(done) as events:
            assert text_of(events) == text
    done = session.run("printf 0123 >&2")
    assert raw(session, done, stream="stderr", offset=2).content == b"23"
    assert raw(session, done, stream="stderr", offset=4).content == b""
    assert refusal(raw(session, done, stream="stderr", offset=5)) == (416, "offset_dropped")


def test_a_flood_is_bounded_and_keeps_its_head_and_tail(stack, owner):
    session = owner.session(limits={"output_mb": 8})
    before = resident_mb(stack.pid("node"))
    done = session.run("echo first; timeout 10 yes; echo last")
    assert done["truncated"]
    assert done["stdout_bytes"] > 5_000_000
    assert done["stdout"].startswith("first\ny\n")
    assert done["stdout"].endswith("last\n")
    assert len(done["stdout"]) < 140_000
    assert resident_mb(stack.pid("node")) < before + 30
    assert raw(session, done).content.startswith(b"first\ny\n")
    assert raw(session, done, offset=done["stdout_bytes"] - 5).content == b"last\n"
    assert refusal(raw(session, done, offset=done["stdout_bytes"] // 2)) == (416, "offset_dropped")
    with session.stream(done) as stream:
        events = list(stream)
    skipped = sum(data["bytes"] for _, name, data in events if name == "gap")
    assert skipped + len(text_of(events)) == done["stdout_bytes"]

    for _ in range(12):
        session.run("head -c 2000000 /dev/zero | tee /dev/stderr")
    stored = int(subprocess.getoutput(f"du -sb {stack.node_folder(session.id)}/commands").split()[0])
    assert stored < 4.1 * 1024 * 1024
    evicted = session.ok("GET", f"/commands/{done['id']}")
    assert (evicted["exit_code"], evicted["stdout"], evicted["truncated"]) == (0, "", True)


def test_a_stream_resumes_with_no_gap_or_repeat(stack, session):
    command = session.start(COUNTING)
    seen, last_id = [], None
    for interrupt in (lambda: None, session.suspend, lambda: stack.kill("node"), lambda: stack.kill("web")):
        session.ok("POST", "/resume")
        with session.stream(command, last_id) as events:
            seen.append(next(events))
        last_id = seen[-1][0]
        interrupt()
    with session.stream(command, last_id) as events:
        seen += events
    assert text_of(seen) == COUNTED
    assert (seen[-1][1], seen[-1][2]["exit_code"]) == ("end", 0)
    assert raw(session, command).text == COUNTED


def test_an_open_stream_lasts_through_a_suspension_and_does_not_wake_it(session):
    command = session.start("echo one; read line; echo two", stdin=True)
    with session.stream(command) as events:
        assert next(events)[2] == {"text": "one\n"}
        session.suspend()
        with session.stream(command) as again:
            assert next(again)[2] == {"text": "one\n"}
        assert session.get()["state"] == "suspended"
        session.ok("POST", f"/commands/{command['id']}/stdin", text="\n")
        assert [name for _, name, _ in events] == ["stdout", "end"]


def test_a_stream_ends_with_lost_when_the_sandbox_dies(stack, session):
    command = session.start("echo kept > file; echo began; sleep 600")
    with session.stream(command) as events:
        next(events)
        stack.kill_sandbox(session.id)
        *_, (_, name, data) = events
    assert (name, data["state"]) == ("end", "lost")
    session.until(state="suspended", reason="crashed", kept="files")
    assert session.sh("cat file") == "kept"
    assert session.get()["last_resume"].items() >= {"memory": False, "reason": "crashed"}.items()
    assert session.wait(command)["state"] == "lost"


def test_a_stream_ends_when_the_node_goes_or_the_session_is_deleted(stack, session):
    command = session.start("echo began; sleep 600")
    with session.stream(command) as events:
        next(events)
        stack.kill("node")
        assert [(name, data["code"]) for _, name, data in events] == [("error", "node_unavailable")]
    with session.stream(command) as events:
        next(events)
        session.ok("DELETE")
        assert [(name, data["state"]) for _, name, data in events] == [("end", "lost")]
    with session.stream(command) as events:
        assert list(events)[-1][2]["state"] == "lost"
