"""The node's side of checkpoints, with a runtime that fails on purpose, and how their bytes are counted."""

import asyncio
import random
import shutil
import uuid

import pytest

from runtimes.base import disk_space
from runtimes.protocol.checkpoints import ListCheckpoints, NotTaken, Seed, TakeCheckpoint
from runtimes.protocol.errors import NodeError
from runtimes.protocol.lifecycle import Launch, Suspend
from runtimes.protocol.node import StorageQuota
from runtimes.protocol.specs import LASTING_ROOT
from runtimes.storage.checkpoints import link_missing
from runtimes.storage.ledger import Ledger
from runtimes.storage.sharing import repeated_in_extents
from tests.drivers.fakes import FakeRuntime, in_a_loop, node_on


class RootOnVolume(FakeRuntime):
    async def create(self, *arguments, **options):
        return {"image": "sha256:fake"} | LASTING_ROOT


async def checkpointed(node):
    await node.order(Launch, 1, 1)
    await node.call(TakeCheckpoint(node.session, key := uuid.uuid4()))
    return Seed(id=uuid.uuid4(), checkpoint=key)


@in_a_loop
async def test_a_checkpoint_and_a_seed_each_happen_once(tmp_path):
    async with node_on(runtime := FakeRuntime(), tmp_path) as node:
        seed = await checkpointed(node)
        await node.call(TakeCheckpoint(node.session, seed.checkpoint))
        assert not (await node.status()).outcome.snapshot
        for generation, operation in ((2, 2), (2, 2), (2, 3)):
            outcome = await node.order(Launch, generation, operation, seed=seed)
            assert (outcome.seeded, outcome.launched.memory) == (seed.id, True)
        await node.order(Suspend, 2, 4)
        await node.order(Launch, 3, 5, seed=seed)
    assert [runtime.calls.count(name) for name in ("copy_volume", "replace_volume")] == [1, 1]


@in_a_loop
async def test_a_seed_that_fails_never_leaves_memory_over_other_files(tmp_path):
    async with node_on(runtime := FakeRuntime(), tmp_path) as node:
        seed = await checkpointed(node)
        await node.order(Suspend, 1, 2)
        missing = await node.order(Launch, 2, 3, seed=Seed(id=uuid.uuid4(), checkpoint=uuid.uuid4()))
        assert (missing.seed_error, missing.snapshot) == ("The checkpoint is not on this node.", True)
        runtime.failing.add("replace_volume")
        failed = await node.order(Launch, 3, 4, seed=seed)
        assert (failed.phase, failed.snapshot, failed.seeded) == ("suspended", False, None)
        runtime.failing.clear()
        assert (await node.order(Launch, 4, 5, seed=seed)).launched.memory


@pytest.mark.parametrize("step", ["stop", "replace_volume", "create", "restore", "connect"])
@in_a_loop
async def test_a_rollback_that_the_node_dies_in_is_done_again_with_its_memory(tmp_path, step):
    before, after = tmp_path / "before", tmp_path / "after"
    before.mkdir()
    async with node_on(runtime := FakeRuntime(), before) as node:
        seed, call = await checkpointed(node), getattr(runtime, step)

        async def copy_what_a_kill_would_leave(*arguments, **options):
            if not after.exists():
                shutil.copytree(before / "node/sessions", after / "node/sessions")
                shutil.copytree(before / "node/checkpoints", after / "node/checkpoints")
            return await call(*arguments, **options)

        setattr(runtime, step, copy_what_a_kill_would_leave)
        await node.order(Launch, 2, 2, seed=seed)
    async with node_on(runtime := FakeRuntime(), after) as restarted:
        restarted.session = node.session
        assert (await restarted.status()).outcome.seeded is None
        outcome = await restarted.order(Launch, 2, 2, seed=seed)
    assert (outcome.seeded, outcome.launched.memory) == (seed.id, True)
    assert runtime.calls.index("replace_volume") < runtime.calls.index("restore")


@in_a_loop
async def test_a_checkpoint_that_fails_or_is_cut_short_leaves_nothing(tmp_path):
    (tmp_path / "node/checkpoints" / uuid.uuid4().hex / "snapshot").mkdir(parents=True)
    async with node_on(runtime := FakeRuntime(), tmp_path) as node:
        await node.order(Launch, 1, 1)
        for step in ("snapshot", "copy_volume", "seal_checkpoint"):
            runtime.failing, runtime.calls = {step}, []
            reply = await node.call(TakeCheckpoint(node.session, uuid.uuid4()))
            assert reply == NotTaken(f"{step} failed on purpose.")
            assert {"proceed", "erase_checkpoint"} <= set(runtime.calls)
        assert not await node.call(ListCheckpoints())
        assert not list((tmp_path / "node/checkpoints").iterdir())
        assert (await node.status()).outcome.phase == "running"


@in_a_loop
async def test_a_full_disk_refuses_a_checkpoint_before_the_session_is_paused(tmp_path, monkeypatch):
    async with node_on(runtime := FakeRuntime(), tmp_path) as node:
        await node.order(Launch, 1, 1)
        monkeypatch.setattr(disk_space, "DATABASE_RESERVE_BYTES", 2**60)
        with pytest.raises(NodeError) as refusal:
            await node.call(TakeCheckpoint(node.session, uuid.uuid4()))
        assert (refusal.value.code, "snapshot" in runtime.calls) == ("host_disk_full", False)
        assert not list((tmp_path / "node/checkpoints").iterdir())


@in_a_loop
async def test_a_session_without_a_lease_is_frozen_again_after_a_checkpoint(tmp_path):
    async with node_on(runtime := RootOnVolume(), tmp_path) as node:
        await node.order(Launch, 1, 1)
        await node.lease(generation=2, revision=2)
        for memory in (True, False):
            assert (await node.call(TakeCheckpoint(node.session, uuid.uuid4(), memory))).memory == memory
            async with asyncio.timeout(30):
                while not (await node.status()).running.frozen:
                    await asyncio.sleep(0.01)
            assert [call for call in runtime.calls if call in ("freeze", "thaw", "proceed")][-1] == "freeze"


def test_each_block_counts_for_the_first_file_that_has_it():
    chance = random.Random(17)
    for _ in range(300):
        files, seen, expected = [], set(), []
        for _ in range(chance.randint(0, 5)):
            edges = sorted(chance.sample(range(40), 2 * chance.randint(0, 6)))
            files.append([(start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=True)])
            blocks = {block for start, length in files[-1] for block in range(start, start + length)}
            expected.append(len(blocks & seen))
            seen |= blocks
        assert repeated_in_extents(files) == expected


def test_a_new_copy_uses_its_tenants_quota_only_for_what_it_does_not_share():
    ledger, copy = Ledger(), uuid.uuid4()
    ledger.open(copy.hex, 100, quota=StorageQuota("tenant", 150, 100, 0, {copy: 0}), shared=95)
    assert ledger.tenants()["tenant"].stored == 105


def test_a_copys_own_input_stays_and_no_link_in_it_is_followed(tmp_path):
    source, target, outside = (tmp_path / name for name in ("source", "target", "outside"))
    for name in ("source/both/a", "source/both/b", "source/link/c", "target/both/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    outside.mkdir()
    (target / "link").symlink_to(outside)
    link_missing(source, target)
    assert (target / "both/a").read_text() == "target/both/a"
    assert (target / "both/b").samefile(source / "both/b")
    assert not list(outside.iterdir())
