"""The node's orders, when the runtime fails or callers are late."""

import asyncio
import copy
import errno
import os
import uuid

import pytest

from runtimes.node import deadlines
from runtimes.node.registry import LAUNCHES_PER_CORE
from runtimes.protocol.wire import NodeError
from tests.drivers.fakes import FakeRuntime, in_a_loop, node_on


@in_a_loop
async def test_an_order_is_carried_out_once_and_an_older_one_never(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        first, *repeats = await asyncio.gather(*(node.order("launch", 1, 1) for _ in range(3)))
        assert repeats == [first, first]
        await node.order("suspend", 1, 2)
        await node.order("launch", 2, 3)
        for late in (("suspend", 1, 2), ("destroy", 1, 4)):
            with pytest.raises(NodeError, match="later order"):
                await node.order(*late)
        with pytest.raises(NodeError, match="not running"):
            await node.run(generation=1)
        await node.order("destroy", 2, 4)
        with pytest.raises(NodeError, match="later order"):
            await node.order("launch", 2, 3)
    assert [runtime.calls.count(name) for name in ("start", "snapshot", "restore")] == [1, 1, 1]


@in_a_loop
async def test_a_snapshot_is_spent_before_it_is_restored_and_no_sooner(tmp_path):
    runtime, valid_at_restore = FakeRuntime(), []
    async with node_on(runtime, tmp_path) as node:

        async def restore(session, folder):
            valid_at_restore.append((folder.parent / "snapshot.json").exists())

        await node.order("launch", 1, 1)
        await node.order("suspend", 1, 2)
        runtime.failing = {"create"}
        failed = await node.order("launch", 2, 3)
        assert (failed["phase"], failed["snapshot"], failed["stopped"]["reason"]) == (
            "suspended",
            True,
            "start_failed",
        )
        runtime.failing, runtime.restore = set(), restore
        assert (await node.order("launch", 3, 4))["launched"] == {"memory": True}
        assert valid_at_restore == [False]


@in_a_loop
async def test_a_restore_that_fails_is_not_tried_twice(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order("launch", 1, 1)
        await node.order("suspend", 1, 2)
        runtime.failing = {"restore"}
        launched = (await node.order("launch", 2, 3))["launched"]
    assert launched == {"memory": False, "reason": "restore_failed", "detail": "restore failed on purpose."}
    assert runtime.calls[-4:] == ["restore", "stop", "create", "start"]


@in_a_loop
async def test_an_unconfirmed_stop_is_quarantined_and_starts_nothing(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order("launch", 1, 1)
        runtime.failing = {"stop", "destroy"}
        assert (await node.order("suspend", 1, 2))["phase"] == "quarantined"
        assert (await node.order("launch", 2, 3))["phase"] == "quarantined"
        assert (await node.order("destroy", 2, 4))["phase"] == "quarantined"
        assert runtime.calls.count("create") == 1
        runtime.failing = set()
        assert (await node.order("destroy", 2, 5))["phase"] == "ended"


@in_a_loop
async def test_work_that_arrives_just_before_an_idle_suspension_wins(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order("launch", 1, 1)
        assert (await node.order("suspend", 1, 2, if_quiet_seconds=3600))["phase"] == "running"
    assert "snapshot" not in runtime.calls


@in_a_loop
async def test_a_lease_read_before_a_revocation_and_delivered_after_it_is_refused(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order("launch", 1, 1)
        earlier_run = (await node.call("current_run"))["run"]
        await node.lease(1, revision=9, admitted=False)
        await node.lease(1, revision=8)
        assert (await node.status()).items() >= {"leased": False, "frozen": True}.items()
        await node.lease(1, revision=10)
        assert (await node.status()).items() >= {"leased": True, "frozen": False}.items()
    async with node_on(FakeRuntime(), tmp_path) as node:
        with pytest.raises(NodeError, match="earlier run"):
            await node.lease(1, revision=8, run=earlier_run)


@in_a_loop
async def test_no_guest_instruction_runs_without_a_lease_for_its_generation_and_image(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order("launch", 1, 1)
        await node.order("suspend", 1, 2)
        refused = [await node.order("launch", 2, 3, leased=False)]
        await node.lease(3, revision=5, revoked_digests=["sha256:fake"])
        refused.append(await node.order("launch", 3, 4, leased=False))
    assert [(each["phase"], each["snapshot"]) for each in refused] == [("suspended", True)] * 2
    assert (runtime.calls.count("start"), runtime.calls.count("restore")) == (1, 0)


@in_a_loop
async def test_launches_that_hang_do_not_hold_up_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    runtime, hanging = FakeRuntime(), asyncio.Queue()
    async with node_on(runtime, tmp_path) as node:
        others, let_go = [copy.copy(node) for _ in range(LAUNCHES_PER_CORE)], asyncio.Event()

        async def start(session):
            if session != node.session:
                hanging.put_nowait(session)
                await let_go.wait()

        runtime.start = start
        for other in others:
            other.session = uuid.uuid4().hex
        stuck = asyncio.gather(*(other.order("launch", 1, 1) for other in others))
        for _ in others:
            await hanging.get()
        assert (await node.order("launch", 1, 1))["phase"] == "running"
        let_go.set()
        await stuck


@in_a_loop
async def test_a_deletion_interrupts_an_order_and_its_repeats(tmp_path):
    runtime, hanging = FakeRuntime(), asyncio.Queue()
    async with node_on(runtime, tmp_path) as node:

        async def restore(session, folder):
            hanging.put_nowait(session)
            await asyncio.Event().wait()

        await node.order("launch", 1, 1)
        await node.order("suspend", 1, 2)
        runtime.restore = restore
        wakes = asyncio.gather(*(node.order("launch", 2, 3) for _ in range(3)), return_exceptions=True)
        await hanging.get()
        assert (await node.order("destroy", 2, 4))["phase"] == "ended"
        assert [refusal.code for refusal in await wakes] == ["stale_order"] * 3
    assert (runtime.calls.count("start"), runtime.calls[-1]) == (1, "destroy")


@in_a_loop
async def test_a_call_that_hangs_meets_its_deadline_and_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(deadlines.SECONDS, "restore", 0.1)
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order("launch", 1, 1)
        await node.order("suspend", 1, 2)
        runtime.restore = lambda *_: asyncio.Event().wait()
        assert (await node.order("launch", 2, 3))["launched"]["reason"] == "restore_failed"
    assert f"Session {node.session}: gvisor restore failed: It did not finish" in caplog.text


@in_a_loop
async def test_a_stop_that_the_host_refuses_is_not_tried_again_unasked(tmp_path, caplog):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:

        async def stop(session):
            raise OSError(errno.EBUSY, "Device or resource busy")

        await node.order("launch", 1, 1)
        runtime.stop = stop
        for _ in range(5):
            assert (await node.order("suspend", 1, 2))["phase"] == "quarantined"
    assert (caplog.text.count("stop failed"), caplog.text.count("Traceback")) == (1, 0)


@in_a_loop
async def test_an_order_that_breaks_the_node_backs_off(tmp_path, caplog):
    async with node_on(FakeRuntime(), tmp_path) as node:
        await node.order("launch", 1, 1)
        for _ in range(20):
            with pytest.raises(NodeError, match="The node failed"):
                await node.order("suspend", 1, 2, unknown_argument=True)
        assert (await node.order("destroy", 1, 3))["phase"] == "ended"
    assert 1 <= caplog.text.count("A call failed") <= 5
