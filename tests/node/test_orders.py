"""The node's orders, when the runtime fails or callers are late."""

import asyncio
import copy
import errno
import os
import uuid

import pytest

from runtimes.node import deadlines, orders
from runtimes.node.registry import LAUNCHES_PER_CORE
from runtimes.protocol.errors import NodeError
from runtimes.protocol.lifecycle import Destroy, Launch, Suspend
from runtimes.protocol.node import GetProcessInfo
from runtimes.protocol.records import Launched
from tests.drivers.fakes import FakeRuntime, in_a_loop, node_on


@in_a_loop
async def test_an_order_is_carried_out_once_and_an_older_one_never(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        first, *repeats = await asyncio.gather(*(node.order(Launch, 1, 1) for _ in range(3)))
        assert repeats == [first, first]
        await node.order(Suspend, 1, 2)
        await node.order(Launch, 2, 3)
        for late in ((Suspend, 1, 2), (Destroy, 1, 4)):
            with pytest.raises(NodeError, match="later order"):
                await node.order(*late)
        with pytest.raises(NodeError, match="not running"):
            await node.run(generation=1)
        await node.order(Destroy, 2, 4)
        with pytest.raises(NodeError, match="later order"):
            await node.order(Launch, 2, 3)
    assert [runtime.calls.count(name) for name in ("start", "snapshot", "restore")] == [1, 1, 1]


@in_a_loop
async def test_a_snapshot_is_spent_before_it_is_restored_and_no_sooner(tmp_path):
    runtime, valid_at_restore = FakeRuntime(), []
    async with node_on(runtime, tmp_path) as node:

        async def restore(session, folder):
            valid_at_restore.append((folder.parent / "snapshot.json").exists())

        await node.order(Launch, 1, 1)
        await node.order(Suspend, 1, 2)
        runtime.failing = {"create"}
        failed = await node.order(Launch, 2, 3)
        assert (failed.phase, failed.snapshot, failed.stopped.reason) == (
            "suspended",
            True,
            "start_failed",
        )
        runtime.failing, runtime.restore = set(), restore
        assert (await node.order(Launch, 3, 4)).launched == Launched(memory=True)
        assert valid_at_restore == [False]


@in_a_loop
async def test_a_restore_that_fails_is_not_tried_twice(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 1, 1)
        await node.order(Suspend, 1, 2)
        runtime.failing = {"restore"}
        launched = (await node.order(Launch, 2, 3)).launched
    assert launched == Launched(False, "restore_failed", "restore failed on purpose.")
    assert runtime.calls[-4:] == ["restore", "stop", "create", "start"]


@in_a_loop
async def test_an_unconfirmed_stop_is_quarantined_and_starts_nothing(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 1, 1)
        runtime.failing = {"stop", "destroy"}
        assert (await node.order(Suspend, 1, 2)).phase == "quarantined"
        assert (await node.order(Launch, 2, 3)).phase == "quarantined"
        assert (await node.order(Destroy, 2, 4)).phase == "quarantined"
        assert runtime.calls.count("create") == 1
        runtime.failing = set()
        assert (await node.order(Destroy, 2, 5)).phase == "ended"


@in_a_loop
async def test_work_that_arrives_just_before_an_idle_suspension_wins(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 1, 1)
        assert (await node.order(Suspend, 1, 2, if_quiet_seconds=3600)).phase == "running"
    assert "snapshot" not in runtime.calls


@in_a_loop
async def test_a_lease_read_before_a_revocation_and_delivered_after_it_is_refused(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 1, 1)
        earlier_run = (await node.call(GetProcessInfo())).run
        await node.lease(1, revision=9, admitted=False)
        await node.lease(1, revision=8)
        revoked = (await node.status()).running
        assert (revoked.leased, revoked.frozen) == (False, True)
        await node.lease(1, revision=10)
        renewed = (await node.status()).running
        assert (renewed.leased, renewed.frozen) == (True, False)
    async with node_on(FakeRuntime(), tmp_path) as node:
        with pytest.raises(NodeError, match="earlier run"):
            await node.lease(1, revision=8, run=earlier_run)


@in_a_loop
async def test_no_guest_instruction_runs_without_a_lease_for_its_generation_and_image(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 1, 1)
        await node.order(Suspend, 1, 2)
        refused = [await node.order(Launch, 2, 3, leased=False)]
        await node.lease(3, revision=5, revoked_digests=["sha256:fake"])
        refused.append(await node.order(Launch, 3, 4, leased=False))
    assert [(each.phase, each.snapshot) for each in refused] == [("suspended", True)] * 2
    assert (runtime.calls.count("start"), runtime.calls.count("restore")) == (1, 0)


@in_a_loop
async def test_launches_that_hang_do_not_hold_up_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    runtime, hanging = FakeRuntime(), asyncio.Queue()
    async with node_on(runtime, tmp_path) as node:
        others, let_go = [copy.copy(node) for _ in range(LAUNCHES_PER_CORE)], asyncio.Event()

        async def start(session):
            if session != node.session.hex:
                hanging.put_nowait(session)
                await let_go.wait()

        runtime.start = start
        for other in others:
            other.session = uuid.uuid4()
        stuck = asyncio.gather(*(other.order(Launch, 1, 1) for other in others))
        for _ in others:
            await hanging.get()
        assert (await node.order(Launch, 1, 1)).phase == "running"
        let_go.set()
        await stuck


@in_a_loop
async def test_a_deletion_interrupts_an_order_and_its_repeats(tmp_path):
    runtime, hanging = FakeRuntime(), asyncio.Queue()
    async with node_on(runtime, tmp_path) as node:

        async def restore(session, folder):
            hanging.put_nowait(session)
            await asyncio.Event().wait()

        await node.order(Launch, 1, 1)
        await node.order(Suspend, 1, 2)
        runtime.restore = restore
        wakes = asyncio.gather(*(node.order(Launch, 2, 3) for _ in range(3)), return_exceptions=True)
        await hanging.get()
        assert (await node.order(Destroy, 2, 4)).phase == "ended"
        assert [refusal.code for refusal in await wakes] == ["stale_order"] * 3
    assert (runtime.calls.count("start"), runtime.calls[-1]) == (1, "destroy")


@in_a_loop
async def test_a_call_that_hangs_meets_its_deadline_and_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(deadlines.SECONDS, "restore", 0.1)
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 1, 1)
        await node.order(Suspend, 1, 2)
        runtime.restore = lambda *_: asyncio.Event().wait()
        assert (await node.order(Launch, 2, 3)).launched.reason == "restore_failed"
    assert f"Session {node.session.hex}: gvisor restore failed: It did not finish" in caplog.text


@in_a_loop
async def test_a_stop_that_the_host_refuses_is_not_tried_again_unasked(tmp_path, caplog):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:

        async def stop(session):
            raise OSError(errno.EBUSY, "Device or resource busy")

        await node.order(Launch, 1, 1)
        runtime.stop = stop
        for _ in range(5):
            assert (await node.order(Suspend, 1, 2)).phase == "quarantined"
    assert (caplog.text.count("stop failed"), caplog.text.count("Traceback")) == (1, 0)


@in_a_loop
async def test_an_order_that_breaks_the_node_backs_off(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(orders, "save_and_stop", lambda *_, **__: 1 / 0)
    async with node_on(FakeRuntime(), tmp_path) as node:
        await node.order(Launch, 1, 1)
        for _ in range(20):
            with pytest.raises(NodeError, match="The node failed"):
                await node.order(Suspend, 1, 2)
        assert (await node.order(Destroy, 1, 3)).phase == "ended"
    assert 1 <= caplog.text.count("A call failed") <= 5
