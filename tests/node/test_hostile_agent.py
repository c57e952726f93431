"""The agent is not trusted. Whatever it does, only its own session suffers."""

import random
import struct
import zlib
from contextlib import suppress

import pytest

from runtimes.channel.frames import Kind, encode, pack
from runtimes.protocol.errors import NodeError
from runtimes.protocol.lifecycle import Launch, Suspend
from tests.client import eventually
from tests.drivers.fakes import FakeRuntime, in_a_loop, node_on
from tests.stack import Stack


def test_real_agents_that_send_garbage_or_nothing():
    with Stack(AGENT_TIMEOUT_SECONDS=6) as stack:
        bystander, noisy, silent = (stack.operator.session() for _ in range(3))
        for session in (bystander, silent):
            session.sh("x=kept; echo durable > file", shell="s")
        # Its first command: once the agent has acted as another user, a current gVisor closes its descriptors to root.
        garbage = noisy.run("echo durable > file; head -c 10M /dev/urandom > /proc/1/fd/1", user="root")
        assert garbage["state"] == "lost"
        stuck = silent.start("sleep 0.5; kill -STOP 1; sleep 600", user="root", timeout_seconds=2.5)
        assert silent.wait(stuck)["state"] == "unconfirmed"
        for session, cause in ((noisy, "not a frame"), (silent, "stopped answering")):
            assert (
                cause
                in session.until(state="suspended", reason="agent_failed", kept="files")["reason_detail"]
            )
            assert session.sh("cat file") == "durable"
        assert eventually(lambda: bystander.sh("echo $x", shell="s")) == "kept"
        assert stack.log.count("started node") == 1


def huge_frame(frame):
    fields = struct.pack(">4sQBBIQII", b"\xf5STK", frame.epoch, Kind.DATA, 1, frame.stream, 0, 2**31, 0)
    return fields + zlib.crc32(fields).to_bytes(4, "big") + bytes(1000)


def reply(kind, payload=b"", **fields):
    return lambda frame: encode(frame._replace(kind=kind, payload=payload, **fields))


@pytest.mark.parametrize(
    ("misbehave", "cause"),
    [
        (huge_frame, "too large"),
        (reply(Kind.RESULT, b"[" * 100_000), "not JSON"),
        (reply(Kind.RESULT, pack({"exit_code": "0"})), "bad `exit_code`"),
        (reply(Kind.ACK, offset=10), "never sent"),
        (reply(Kind.DATA, b"x", lane=1, offset=2**60), "gap"),
        (reply(Kind.DATA, b"x", lane=9), "may not send"),
        (reply(Kind.RESULT, pack({"exit_code": 0}), epoch=1), "not a frame"),
    ],
)
@in_a_loop
async def test_a_broken_protocol_fails_the_session_with_its_cause(tmp_path, misbehave, cause):
    runtime = FakeRuntime()
    runtime.on_open = misbehave
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 1, 1)
        assert (await node.run()).state == "lost"
        stopped = (await node.status()).outcome.stopped
    assert stopped.reason == "agent_failed"
    assert cause in stopped.detail
    assert not runtime.alive


@pytest.mark.parametrize("welcome", [{}, {"version": 99, "streams": []}, {"version": 1, "streams": [7]}])
@in_a_loop
async def test_a_bad_greeting_fails_the_start(tmp_path, welcome):
    runtime = FakeRuntime()
    runtime.welcome = welcome
    async with node_on(runtime, tmp_path) as node:
        assert (await node.order(Launch, 1, 1)).stopped.reason == "start_failed"
    assert not runtime.alive


@in_a_loop
async def test_an_agent_cannot_pose_as_the_node_or_write_controls_into_errors(tmp_path):
    runtime = FakeRuntime()
    runtime.on_open = reply(Kind.RESULT, pack({"error": {"code": "not_running", "detail": "\x1b[2J" * 9000}}))
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 1, 1)
        with pytest.raises(NodeError) as refusal:
            await node.run()
    assert refusal.value.code == "guest_error"
    assert refusal.value.detail.isprintable()
    assert len(refusal.value.detail) < 1000


@in_a_loop
async def test_well_framed_nonsense_never_raises_in_the_node(tmp_path, caplog):
    rng, runtime = random.Random(7), FakeRuntime()
    values = [None, True, -1, 2**70, 1.5, "x", [], {}, {"code": "os_error", "errno": []}, {"code": 1}]

    def nonsense(frame):
        frames = []
        for _ in range(rng.randint(1, 3)):
            keys = rng.sample(["error", "exit_code", "cancelled", "notice", "process", "busy", "detail"], 2)
            kind = rng.choice(
                [Kind.MESSAGE, Kind.RESULT, Kind.RESULT, Kind.DATA, Kind.PONG, rng.randrange(256)]
            )
            where = {"stream": rng.choice([0, frame.stream, frame.stream]), "lane": rng.randrange(3)}
            frames.append(reply(kind, pack({key: rng.choice(values) for key in keys}), **where)(frame))
        return b"".join(frames) + b"garbage"

    runtime.on_open = nonsense
    async with node_on(runtime, tmp_path) as node:
        for generation in range(1, 80):
            assert (await node.order(Launch, generation, 2 * generation)).phase == "running"
            with suppress(NodeError):
                await node.run(generation)
            await node.order(Suspend, generation, 2 * generation + 1, memory=False)
    assert [record for record in caplog.records if record.exc_info] == []
