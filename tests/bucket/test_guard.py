"""What a node does about a session whose files it lacks."""

import os

import pytest

from runtimes.protocol.bucket import EvictSession
from runtimes.protocol.errors import NodeError
from runtimes.protocol.lifecycle import Launch, Stop, Suspend
from runtimes.protocol.node import ForgetEnded
from tests.drivers.fakes import FakeRuntime, in_a_loop, node_on


@in_a_loop
async def test_a_launch_boots_no_missing_stale_or_evicted_copy(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:

        async def is_refused(generation, operation, files_generation):
            with pytest.raises(NodeError, match="latest files"):
                await node.order(Launch, generation, operation, files_generation=files_generation)

        await is_refused(1, 1, files_generation=1)
        assert (await node.order(Launch, 1, 1)).phase == "running"
        await node.order(Suspend, 1, 2)
        # It ran elsewhere meanwhile, and a later order does not make this copy any newer.
        await node.order(Stop, 2, 5)
        await is_refused(3, 6, files_generation=2)
        await node.call(EvictSession(node.session, 6))
        await is_refused(3, 7, files_generation=0)

        folder = tmp_path / "node/sessions" / node.session.hex
        await node.call(ForgetEnded())
        assert os.listdir(folder) == ["record.json"]
        os.utime(folder, (0, 0))
        await node.call(ForgetEnded())
        assert not folder.exists()
        await is_refused(3, 7, files_generation=1)
    assert [runtime.calls.count(name) for name in ("start", "restore")] == [1, 0]
