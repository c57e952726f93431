import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import stockade
from tests.harnesses.flaky import Flaky
from tests.stack import free_port


def test_broken_connections_make_nothing_twice_and_lose_nothing(stack, owner, tmp_path):
    with Flaky(stack.port) as proxy, stockade.Client(proxy.url, owner.token) as client:
        proxy.cut_at = [b"201 Created"]
        session = client.create_session(name="once")
        assert [each.id for each in client.sessions()] == [session.id] == [client.session("once").id]

        proxy.cut_at = [b"201 Created"]
        assert session.run("echo ran >> log; cat log").stdout == "ran\n"

        command = session.start("for n in $(seq 9); do read line; echo $line-$n; done; exit 3", stdin=True)
        # Events alone: the reply to `send` may hold the same output, and is not retried.
        proxy.cut_at = [rb"data: .*line-3", rb"data: .*line-7"]
        command.send("line\n")
        text = ""
        for output in command.stream():
            text += output.text
            if text.count("\n") < 9:
                command.send("line\n")
        assert (text.split(), command.info.exit_code) == ([f"line-{n}" for n in range(1, 10)], 3)

        session.write("big", content := b"x" * 3_000_000 + b"END")
        assert not proxy.cut_at
        proxy.cut_at = [b"xEND"]
        session.download("big", tmp_path / "big")
        assert ([path.read_bytes() for path in tmp_path.iterdir()], proxy.cut_at) == ([content], [])

        # Input has no key, so sending it again could send it twice.
        reader = session.start("cat", stdin=True)
        proxy.cut_at = [b"200 OK"]
        with pytest.raises(stockade.Unavailable):
            reader.send("once")
        reader.send(close=True)
        assert reader.wait().stdout == "once"


def test_the_asynchronous_client_and_its_errors_in_a_reviewed_tenant(stack, tmp_path):
    tenant = stack.tenant(exports="reviewed")
    owner, reviewer = stack.member(tenant), stack.member(tenant, "reviewer")
    (source := tmp_path / "given.txt").write_text("given")

    async def story(client):
        with pytest.raises(stockade.Invalid) as refused:
            await client.create_session(limits={"memory_mb": 1})
        assert refused.value.field == "limits.memory_mb"
        async with await client.create_session(inputs=[await client.upload(source)]) as session:
            await session.upload(source, "/output/a")
            command = await session.start(["cp", "-v", "/input/given.txt", "/output/b"])
            assert "/output/b" in "".join([output.text async for output in command.stream()])
            assert await session.read_text("/output/b") == "given"
            with pytest.raises(stockade.ReviewRequired):
                await session.read("/output/b")
            with pytest.raises(stockade.NotFound):
                await session.read_text("absent")
            assert (await session.suspend()).kept == "snapshot"
            good, bad = (await session.publish()).artifacts
        with pytest.raises(stockade.WaitTimedOut):
            await client.wait_for_approval(good, timeout=0.1)
        reviewer.review("approve", good.fields)
        reviewer.review("reject", bad.fields, note="Not this one.")
        await client.download_artifact(await client.wait_for_approval(good), tmp_path / "a")
        with pytest.raises(stockade.NotApproved, match="Not this one"):
            await client.wait_for_approval(bad.id)
        assert (await client.sessions(), (tmp_path / "a").read_text()) == ([], "given")

    async def main():
        async with stockade.AsyncClient(stack.url, owner.token) as client:
            await story(client)

    asyncio.run(main())


@pytest.mark.parametrize(
    "wait", [stockade.Command.wait, lambda command: list(command.stream())], ids=["wait", "stream"]
)
def test_waiting_wakes_the_session_or_raises_why_not(stack, owner, session, wait):
    with stockade.Client(stack.url, owner.token, retry_seconds=0) as client, ThreadPoolExecutor(1) as thread:
        client.session(session.id).run("exit", shell="s")
        command = client.session(session.id).start("read line", stdin=True, shell="s")
        assert [notice.kind for notice in command.info.notices] == ["shell_reset"]
        session.suspend()

        stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", quota={"max_running": 1})
        other = owner.session()
        with pytest.raises(stockade.Unavailable, match="queued"):
            command.wait(timeout=1) if wait is stockade.Command.wait else wait(command)
        session.suspend()
        other.ok("DELETE")

        waiting = thread.submit(wait, command)
        session.until(state="running")
        command.send("\n")
        waiting.result()
        assert (command.info.exit_code, len(command.info.notices)) == (0, 1)


def test_a_wrong_address_or_token_is_named(stack):
    for url, token, kind, words in [
        (f"http://127.0.0.1:{free_port()}", "stk_0", stockade.Unavailable, "Cannot reach"),
        ("127.0.0.1:8000", "stk_0", stockade.Invalid, "STOCKADE_URL"),
        (stack.url, "stk_0", stockade.Unauthenticated, "unknown"),
        (stack.url, "two words", stockade.Unauthenticated, "STOCKADE_TOKEN"),
    ]:
        with pytest.raises(kind, match=words):
            stockade.Client(url, token, retry_seconds=0).sessions()
