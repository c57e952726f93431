"""Checkpoints, forks, templates and resizing, through the client's commands and MCP."""

import asyncio
import json

import pytest

import stockade
from tests.capacity.support import set_quota
from tests.harnesses.test_mcp import ID, inside_marks, tools_of

STATE = "echo $x $(cat file)"


def test_the_client_saves_goes_back_and_forks(stack, owner, session):
    with stockade.Client(owner.url, owner.token) as client:
        source = client.session(session.id)
        source.run("x=1; echo one > file", shell="main")
        first = source.checkpoint("first")
        assert (first.memory, first.session, client.checkpoint(first.id).name) == (True, source.id, "first")
        source.run("x=2; echo two > file", shell="main")

        set_quota(stack, owner, max_running=2)
        copies = source.fork(2, checkpoint="first", labels={"try": "a"})
        assert [(each.info.state, each.info.parent) for each in copies] == [
            ("running", first.id),
            ("queued", first.id),
        ]
        for copy in copies:
            with copy:
                assert copy.run(STATE, shell="main").stdout == "1 one\n"

        assert source.rollback(first.id[:8]).state == "running"
        assert source.run(STATE, shell="main").stdout == "1 one\n"
        source.checkpoint("first", memory=False)
        with pytest.raises(stockade.Conflict, match="2 checkpoints match"):
            source.rollback("first")
        client.delete_checkpoint(first)
        with pytest.raises(stockade.NotFound):
            client.create_session(checkpoint=first)


def test_the_commands_say_when_only_files_were_kept(shell, session):
    session.sh("x=1; echo one > file", shell="main")
    saved = shell(f"stockade checkpoint {session.id} plain --files-only").stdout.strip()
    session.sh("echo two > file")
    assert "plain  files only" in shell(f"stockade checkpoint {session.id} --list").stdout
    for start in (f"new --checkpoint {saved}", f"fork {session.id} --checkpoint plain"):
        done = shell(f"copy=$(stockade {start}); stockade run $copy cat file; stockade rm $copy")
        assert (done.stdout.split()[0], "without its processes" in done.stderr) == ("one", True)

    done = shell(f"stockade rollback {session.id} plain")
    assert ("without its processes" in done.stdout, session.sh("cat file")) == (True, "one")
    assert shell(done.stderr.partition("To undo this: ")[2]).stdout.endswith(": running\n")
    assert session.sh(STATE, shell="main") == "1 two"
    assert (
        "no checkpoint"
        in shell(
            f"stockade checkpoint {session.id} plain --delete; stockade rollback {session.id} plain", 1
        ).stderr
    )


def test_a_model_saves_goes_back_and_forks(stack, owner, session):
    async def story():
        async with tools_of(owner) as call:
            session.sh("x=1; echo one > file", shell="main")
            saved = ID.search(await call("checkpoint", session=session.id, name="first"))[0]
            assert "files only" in await call("checkpoint", session=session.id, memory=False)
            session.sh("x=2; echo two > file", shell="main")
            (copy,) = ID.findall(await call("fork", session=session.id))
            told = await call("rollback", session=session.id, checkpoint=saved)
            assert session.sh(STATE, shell="main") == "1 one"
            assert inside_marks(await call("run", session=copy, command=STATE, shell="main")) == "2 two"
            undo, plain, first = inside_marks(await call("list_checkpoints", session=session.id)).split("\n")
            assert (undo.split()[0], first.split()[2:]) == (ID.search(told)[0], ["files+processes", "first"])
            assert "no processes" in await call("fork", session=session.id, checkpoint=plain.split()[0])
        async with tools_of(stack.member(owner.tenant)) as call:
            for tool in ("checkpoint", "list_checkpoints", "fork"):
                assert "not_found" in await call(tool, fails=True, session=session.id)
            assert "not_found" in await call("rollback", fails=True, session=session.id, checkpoint=saved)

    asyncio.run(story())


def test_resize_keeps_the_other_variables_and_asks_before_a_restart(shell, owner):
    session = owner.session(env={"A": "1", "B": "2"}, limits={"memory_mb": 256})
    session.sh("x=1", shell="main")
    resize = f"stockade resize {session.id}"
    changed = json.loads(shell(f"{resize} --memory-mb 512 -e C=3 --unset-env B --json").stdout)
    assert (changed["limits"]["memory_mb"], session.sh("echo $A $B $C")) == (512, "1 3")
    assert "--allow-restart" in shell(f"{resize} --processes 100", 1).stderr
    assert session.sh("echo $x", shell="main") == "1"
    assert shell(f"{resize} --processes 100 --allow-restart").stdout.split()[-1] == "100"


def test_templates_are_built_followed_shared_and_used(stack, shell):
    tenant = stack.tenant()
    manager, member = stack.member(tenant, "manager"), stack.member(tenant)
    build = """echo given > data; stockade template build web --input data --memory-mb 256 \
        --run 'cp /input/data .; echo copied' --start 'exec sleep 600' --run-as-root 'id -un'"""
    log = shell(build, STOCKADE_TOKEN=manager.token).stdout.splitlines()
    assert [line for line in log if not line.startswith("Step")] == ["copied", "root", "web: ready"]
    use = "stockade run $(stockade new mine -t web) 'cat data; pgrep -c sleep'"
    assert "no template" in shell("stockade new -t web", 1, STOCKADE_TOKEN=member.token).stderr
    shell("stockade template share web", STOCKADE_TOKEN=manager.token)
    assert shell(use, STOCKADE_TOKEN=member.token).stdout == "given\n1\n"

    failed = shell(
        "stockade template build bad -t web --run 'echo why; exit 3'", 1, STOCKADE_TOKEN=member.token
    )
    assert (failed.stdout.splitlines()[-1], "exited with 3" in failed.stderr) == ("why", True)
    save = "stockade template rm bad; stockade template save plain mine --files-only; stockade template ls --json"
    saved = shell(save, STOCKADE_TOKEN=member.token)
    listed = json.loads(saved.stdout.splitlines()[-1])
    assert {each["name"]: each["memory"] for each in listed} == {"web": True, "plain": False}
    assert "without memory" in saved.stderr

    async def story():
        async with tools_of(member) as call:
            opened = await call("open_session", name="other", template="plain")
            assert "no processes" in opened
            assert inside_marks(await call("read_file", session=ID.search(opened)[0], path="data")) == "given"

    asyncio.run(story())
