"""The node follows what a driver declares, whatever its name."""

import asyncio
import uuid
from dataclasses import replace

import pytest

from runtimes.base.errors import Unschedulable
from runtimes.base.importer import Budget
from runtimes.drivers import DRIVERS
from runtimes.drivers.contract import Inspection
from runtimes.protocol.errors import NodeError
from runtimes.protocol.files import CopyOutput
from runtimes.protocol.lifecycle import Launch, Suspend
from tests.drivers.fakes import SPEC, FakeRuntime, in_a_loop, node_on


@pytest.fixture
def declare(monkeypatch):
    return lambda **can: monkeypatch.setitem(DRIVERS, SPEC.driver, replace(DRIVERS[SPEC.driver], **can))


@pytest.mark.parametrize(("survives", "phase"), [(True, "running"), (False, "suspended")])
@in_a_loop
async def test_a_broken_channel_is_reconnected_only_if_the_sandbox_survives_that(
    tmp_path, declare, survives, phase
):
    declare(survives_broken_channel=survives)
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node, asyncio.timeout(30):
        await node.order(Launch, 1, 1)
        runtime.agents[0].cancel()
        while len(runtime.agents) < 2 and "stop" not in runtime.calls:
            await asyncio.sleep(0.01)
        assert (await node.status()).outcome.phase == phase


@pytest.mark.parametrize(("can_freeze", "phase"), [(True, "running"), (False, "suspended")])
@in_a_loop
async def test_a_sandbox_that_cannot_freeze_is_stopped_for_a_publication(
    tmp_path, declare, can_freeze, phase
):
    declare(can_freeze=can_freeze)
    async with node_on(FakeRuntime(), tmp_path) as node:
        await node.order(Launch, 1, 1)
        with pytest.raises(NodeError, match="never freezes"):
            await node.call(CopyOutput(node.session, uuid.uuid4(), None, Budget(9, 9)))
        assert (await node.status()).outcome.phase == phase


@in_a_loop
async def test_a_sandbox_that_awaits_a_machine_says_why_until_it_is_suspended(tmp_path, declare):
    declare(awaits_placement=True)
    runtime = FakeRuntime()

    async def start(session):
        raise Unschedulable("The cluster is full.")

    async def inspect(session):
        return Inspection(alive=True, unplaced="It is still full.")

    runtime.start, runtime.inspect = start, inspect
    async with node_on(runtime, tmp_path) as node:
        assert (await node.order(Launch, 1, 1)).unplaced == "The cluster is full."
        assert (await node.status()).outcome.unplaced == "It is still full."
        assert "stop" not in runtime.calls
        await node.order(Suspend, 1, 2)
        assert runtime.calls[-1] == "stop"
