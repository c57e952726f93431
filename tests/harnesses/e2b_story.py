"""What both versions of E2B's SDK must be able to do. It is run by each, with only its variables set."""

import asyncio
import io
import os
import time
from contextlib import contextmanager
from importlib.metadata import version

import e2b
from e2b import AsyncSandbox, FilesystemEventType, FileType, PtySize, Sandbox, SandboxQuery, SandboxState

NEWEST = version("e2b") != "2.31.0"


@contextmanager
def raises(kind, words=""):
    try:
        yield
    except kind as error:
        assert words in str(error), error  # noqa: PT017
    else:
        raise AssertionError(f"No {kind.__name__}")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def commands(sandbox):
    run = sandbox.commands.run
    done = run("echo $A $B $PWD $USER; echo ü >&2", envs={"B": "b"})
    assert (done.stdout, done.stderr, done.exit_code) == ("a b /home/user user\n", "ü\n", 0)
    assert run("pwd; whoami", user="root", cwd="/tmp").stdout == "/tmp\nroot\n"
    with raises(e2b.CommandExitException, "code 3"):
        run("exit 3")
    with raises(e2b.InvalidArgumentException, "cwd"):
        run("true", cwd="/absent")
    with raises(e2b.TimeoutException):
        run("sleep 3", timeout=1)

    reader = run("read first; cat; echo $first", background=True, stdin=True)
    listed = {each.pid: each for each in sandbox.commands.list()}[reader.pid]
    assert (listed.cmd, listed.args[-1][:4]) == ("/bin/bash", "read")
    reader.disconnect()
    again = sandbox.commands.connect(reader.pid)
    sandbox.commands.send_stdin(reader.pid, "one\n")
    if NEWEST:
        sandbox.commands.stream_input(reader.pid, ["t", b"wo\n"])
    else:
        sandbox.commands.send_stdin(reader.pid, "two\n")
    sandbox.commands.close_stdin(reader.pid)
    assert again.wait().stdout == "two\none\n"

    sleeper = run("sleep 600", background=True)
    run(f"kill -0 {sleeper.pid}")
    assert sleeper.kill()
    with raises(e2b.CommandExitException, "-1"):
        sleeper.wait()
    assert not sandbox.commands.kill(sleeper.pid)
    with raises(e2b.NotFoundException):
        sandbox.commands.connect(sleeper.pid)


def pty(sandbox):
    terminal, seen = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"C": "c"}), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; printf '\\e[31m%s\\e]52;c;eA==\\a!' $C; exit\n")
    assert terminal.wait(on_pty=seen.append).exit_code == 0
    assert b"30 100\r\n\x1b[31mc!" in b"".join(seen), seen
    terminal, seen = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.send_stdin(terminal.pid, b"exec bash -c 'touch /tmp/reading; read x; echo got $x.'\n")
    sandbox.commands.run("until [ -e /tmp/reading ]; do sleep 0.05; done; rm /tmp/reading")
    sandbox.pty.send_stdin(terminal.pid, b"abc\x15d\n")
    terminal.wait(on_pty=seen.append)
    assert b"got d." in b"".join(seen), seen
    assert sandbox.pty.kill(sandbox.pty.create(PtySize(rows=24, cols=80)).pid)


def files(sandbox):
    files, content = sandbox.files, bytes(range(256)) * 12_000
    written = files.write("notes/a.txt", "text")
    assert (written.path, written.name, files.read("~/notes/a.txt")) == (
        "/home/user/notes/a.txt",
        "a.txt",
        "text",
    )
    odd = 'notes/deep/"ü" \\ b'
    files.write_files([{"path": odd, "data": content}, {"path": "/tmp/empty", "data": ""}])
    assert (files.read(odd, format="bytes"), files.read("/tmp/empty")) == (content, "")
    files.write("/root/packed", io.BytesIO(content), user="root", gzip=True)
    assert b"".join(files.read("/root/packed", user="root", format="stream")) == content
    with raises(e2b.SandboxException, "Permission denied"):
        files.read("/root/packed")
    with raises(e2b.NotFoundException):
        files.read("absent")
    with raises(e2b.InvalidArgumentException):
        files.read("notes")

    assert (files.make_dir("notes/new/inner"), files.make_dir("notes/new")) == (True, False)
    assert [each.name for each in files.list("notes")] == ["a.txt", "deep", "new"]
    assert [each.name for each in files.list("notes", depth=2)] == ["a.txt", "deep", odd[11:], "new", "inner"]
    info = files.rename("notes/a.txt", "moved/b.txt")
    assert (info.type, info.size, info.mode, info.permissions, info.owner) == (
        FileType.FILE,
        4,
        0o644,
        "-rw-r--r--",
        "user",
    )
    sandbox.commands.run("ln -s moved first; ln -s first link; ln -s absent dangling")
    link, dangling = files.get_info("link"), files.get_info("dangling")
    assert (link.symlink_target, link.mode, link.permissions) == ("/home/user/moved", 0o755, "Lrwxrwxrwx")
    assert (dangling.symlink_target, dangling.mode) == ("/home/user/dangling", 0)
    if NEWEST:
        assert (link.type, link.symlink_target_type) == (FileType.SYMLINK, FileType.DIR)
        assert (dangling.type, dangling.symlink_target_type) == (FileType.SYMLINK, None)
    else:
        assert link.type == FileType.DIR
    assert files.get_info("/tmp").permissions == "dtrwxrwxrwx"
    files.remove("notes")
    files.remove("notes")
    assert (files.exists("notes"), files.exists("link/b.txt")) == (False, True)

    watch = files.watch_dir("moved", recursive=True, include_entry=True)
    files.write("moved/sub/c", "c")
    sandbox.commands.run("cd moved; chmod +x b.txt; mv b.txt d; rm d")
    events = watch.get_new_events()
    told, kind = [(each.type, each.name) for each in events], FilesystemEventType
    assert told[0] == (kind.CREATE, "sub")
    assert {(kind.WRITE, "sub/c"), (kind.CHMOD, "b.txt"), (kind.RENAME, "b.txt"), (kind.REMOVE, "d")} <= set(
        told
    ), told
    assert (events[0].entry.path, watch.get_new_events()) == ("/home/user/moved/sub", [])
    for path, data in (("new", "1"), ("new", "2"), ("empty", "")):
        files.write(f"moved/{path}", data)
    files.rename("/tmp/empty", "moved/arrived")
    assert [f"{each.type.value} {each.name}" for each in watch.get_new_events()] == [
        *("create new", "chmod new", "write new", "chmod new", "write new"),
        *("create empty", "chmod empty", "create arrived"),
    ]
    sandbox.commands.run("cd moved; rm new; touch new")
    removal = watch.get_new_events()[0]
    assert (removal.type, removal.entry) == (kind.REMOVE, None)
    watch.stop()
    with raises(e2b.NotFoundException):
        files.watch_dir("absent")


def metadata(sandbox):
    files, tags = sandbox.files, {"kind": "note", "long": "x" * 3000}
    if os.environ["KEEPS_FILE_METADATA"] == "True":
        for folder in ("/home/user", "/workspace", "/output", "/tmp", "/var/tmp"):
            assert files.write(f"{folder}/tagged", "", metadata=tags).metadata == tags
            assert files.rename(f"{folder}/tagged", "/workspace/tags/moved").metadata == tags
        assert [each.metadata for each in files.list("/workspace/tags")] == [tags]
    else:
        with raises(e2b.InvalidArgumentException, "no extended attributes"):
            files.write("tagged", "", metadata=tags)
        assert not files.exists("tagged")
    with raises(e2b.InvalidArgumentException, "4096 bytes"):
        files.write("tagged", "", metadata={"long": "x" * 4096})


async def asynchronously(sandbox_id):
    sandbox, events, lines = await AsyncSandbox.connect(sandbox_id), asyncio.Queue(), []
    watch = await sandbox.files.watch_dir("/tmp", events.put_nowait)
    await sandbox.commands.run("echo made | tee /tmp/seen", on_stdout=lines.append)
    assert ((await asyncio.wait_for(events.get(), 30)).name, lines) == ("seen", ["made\n"])
    await watch.stop()


def names(**query):
    pages, found = Sandbox.list(SandboxQuery(**query), limit=1), []
    while pages.has_next:
        found += [each.metadata["a name"] for each in pages.next_items()]
    return found


def lifecycle(sandbox):
    info = sandbox.get_info()
    assert (info.template_id, info.state, info.metadata) == ("base", SandboxState.RUNNING, {"a name": "x/1"})
    sandbox.set_timeout(1000)
    Sandbox.connect(sandbox.sandbox_id, timeout=10)
    assert 990 < sandbox.get_info().end_at.timestamp() - time.time() <= 1000
    metrics = sandbox.get_metrics()[-1]
    assert 0 < metrics.mem_used < metrics.mem_total == 2**30

    waiting = sandbox.commands.run("read line; echo still $line", background=True, stdin=True)
    sandbox.pause()
    assert not sandbox.is_running()
    with raises(e2b.TimeoutException, "not found"):
        sandbox.commands.run("true")

    brief = Sandbox.create(
        timeout=1, metadata={"a name": "brief"}, lifecycle={"on_timeout": "pause", "auto_resume": True}
    )
    eventually(lambda: brief.get_info().state == SandboxState.PAUSED)
    assert brief.commands.run("echo woken").stdout == "woken\n"
    assert (names(), names(state=[SandboxState.PAUSED])) == (["brief", "x/1"], ["x/1"])
    assert names(metadata={"a name": "x/1"}) == ["x/1"]
    endless = brief.commands.run("sleep 600", background=True)
    assert (brief.kill(), brief.kill(), brief.is_running()) == (True, False, False)
    with raises(e2b.TimeoutException, "killed or reached its end of life"):
        endless.wait()

    again = sandbox.connect().commands.connect(waiting.pid)
    sandbox.commands.send_stdin(waiting.pid, "here\n")
    assert again.wait().stdout == "still here\n"
    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running())
    with raises(e2b.NotFoundException):
        sandbox.get_info()


def refusals(sandbox):
    with raises(e2b.SandboxException, "There is no image"):
        Sandbox.create("absent")
    with raises(e2b.SandboxException, "does not support"):
        Sandbox.create(network={"deny_out": ["192.0.2.0/24"]})
    recipe = e2b.Template(file_context_path=os.path.dirname(__file__)).from_base_image()
    e2b.Template.build(recipe.copy("e2b_story.py", "./").run_cmd("mv e2b_story.py built"), "mine")
    with Sandbox.create("mine") as built:
        snapshot = built.create_snapshot()
    with Sandbox.create(snapshot.snapshot_id) as copy:
        assert copy.files.exists("built")
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    with raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)


if __name__ == "__main__":
    made = Sandbox.create(envs={"A": "a"}, metadata={"a name": "x/1"})
    for part in (commands, pty, files, metadata, refusals):
        part(made)
    asyncio.run(asynchronously(made.sandbox_id))
    lifecycle(made)
    print(version("e2b"))
