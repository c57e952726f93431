"""Storing, fetching and evicting on two real nodes."""

import os
import random
import shutil
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec import structs

from runtimes.base.sizes import MIB
from runtimes.bucket import manifests, objects
from runtimes.bucket.manifests import Entry, Manifest, Piece, Place
from runtimes.protocol.bucket import EvictSession, FetchCheckpoint, StoreCheckpoint
from runtimes.protocol.checkpoints import HasCheckpoint, Seed, TakeCheckpoint
from runtimes.protocol.commands import FollowOutput, ViewCommands
from runtimes.protocol.files import FileHeader, StoreInput
from runtimes.protocol.lifecycle import Destroy, GetNotices, Launch, PackSnapshot, Stop, Suspend
from runtimes.protocol.programs import TerminalProgram
from runtimes.protocol.terminals import OpenTerminal, ReadScreen, TypeText, ViewTerminal
from runtimes.storage.pool import Pool
from tests.bucket.nodes import SECONDS, BareNode, Row, bucket_at, refusal
from tests.client import eventually
from tests.nodes.network import Relay
from tests.scale.conftest import object_store  # noqa: F401

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def nodes():
    with BareNode(FREEZE_SECONDS=1) as first, BareNode() as second:
        yield first, second
        assert "Traceback" not in first.log + second.log, first.log + second.log


@pytest.fixture
def row(nodes, object_store):  # noqa: F811
    yield (made := Row(bucket_at(object_store.port)))
    for node in nodes:
        made.order(node, Destroy)
        eventually(lambda node=node: not leftovers(node))


@pytest.fixture
def link(row, object_store):  # noqa: F811
    """The row's way to the bucket, which a test can hold up."""
    with closing(Relay(0, socket.socket, lambda: _Redirected(object_store.port))) as relay:
        row.bucket = bucket_at(relay._listener.getsockname()[1])
        yield relay


class _Redirected(socket.socket):
    def __init__(self, port):
        super().__init__()
        self._port = port

    def connect(self, address):
        super().connect((address[0], self._port))


def leftovers(node):
    return [*node.layout.node.glob("transfers.new/*"), *node.layout.node.glob("pool/transfers.new/*")]


def volume_of(node, row):
    return Pool(node.layout.node).volumes / f"{row.id.hex}.ext4"


def view(node, row, command):
    return node.call(ViewCommands(row.id, [command], 0, 1000))[command]


def read_to_end(call):
    while call.receive() is not None:
        pass


def give_input(node, row):
    _, call = node.client.open(StoreInput(row.id))
    with call:
        for message in (
            FileHeader("in/run", 5, executable=True),
            b"given",
            FileHeader("l", 0, False, target="in/run"),
            None,
        ):
            call.send(message)
        call.receive()


def test_a_session_wakes_on_another_node_with_all_that_it_had(nodes, row):
    a, b = nodes
    give_input(a, row)
    row.launch(a)
    row.run(a, "echo kept > /workspace/file; echo memory > /tmp/file")
    waiting = row.start(
        a, "echo before; until [ -e /tmp/go ]; do sleep .05; done; echo after"
    ).outcome.command
    terminal = uuid.uuid4()
    a.call(OpenTerminal(row.id, row.generation, terminal, TerminalProgram(argv=["cat"], cols=80, rows=24)))
    a.call(TypeText(row.id, terminal, "typed\n"))
    eventually(lambda: "typed" in a.call(ReadScreen(row.id, terminal)).lines[1])
    row.suspend(a)
    state, stored = row.store(a)
    assert (stored.memory, stored.running, stored.needs) == (True, False, [])
    assert stored.size_bytes == sum(objects.sizes(row.bucket, state.id).values())

    _, viewer = a.client.open(ViewTerminal(row.id, terminal))
    _, follower = a.client.open(FollowOutput(row.id, waiting, {"stdout": 0}))
    with viewer, follower:
        row.evict(a)
        assert [refusal(read_to_end, each) for each in (viewer, follower)] == ["interrupted"] * 2
    assert os.listdir(a.node_folder(row.id.hex)) == ["record.json"]
    assert not volume_of(a, row).exists()

    row.fetch(b, state, whole=False)
    assert not volume_of(b, row).exists()
    row.order(b, Stop)
    assert view(b, row, waiting).stdout[0] == b"before\n"
    assert "typed" in b.call(ReadScreen(row.id, terminal)).lines[1]
    with b.client.open(ViewTerminal(row.id, terminal))[1] as viewer:
        row.fetch(b, state)
        assert row.launch(b, files_generation=1).memory
        b.call(TypeText(row.id, terminal, "again\n"))
        while b"again" not in (shown if isinstance(shown := viewer.receive(), bytes) else b""):
            pass
    found = row.run(b, "cat /workspace/file /tmp/file /input/l; test -x /input/in/run && touch /tmp/go")
    assert found.split() == ["kept", "memory", "given"]
    eventually(lambda: view(b, row, waiting).stdout[0] == b"before\nafter\n")

    row.suspend(b)
    b.call(PackSnapshot(row.id))
    packed, _ = row.store(b, state)
    row.fetch(a, packed)
    assert row.launch(a, files_generation=2).memory


def test_a_node_boots_no_missing_partial_evicted_or_stale_copy(nodes, row):
    a, b = nodes

    def refusals_on(node, files_generation):
        launch = Launch(
            row.id, row.generation + 1, row.operation + 1, row.spec, files_generation=files_generation
        )
        return refusal(node.call, launch), row.status(node).operation < launch.operation

    row.launch(a)
    row.suspend(a)
    first, _ = row.store(a)
    assert refusals_on(b, 1) == ("not_on_node", True)
    row.fetch(b, first, whole=False)
    assert refusals_on(b, 0) == ("not_on_node", True)
    for request in (TakeCheckpoint(row.id, uuid.uuid4()), row.store_request(), Suspend(row.id, 1, 3)):
        assert refusal(b.call, request) == "not_on_node"
    late_fetch = row.fetch_request(first)
    b.call(late_fetch)
    row.launch(b, files_generation=1)
    assert (
        refusal(row.fetch, b, first) == refusal(b.call, EvictSession(row.id, row.operation)) == "stale_order"
    )
    row.suspend(b)
    assert refusal(b.call, late_fetch) == refusal(b.call, EvictSession(row.id, 2)) == "stale_order"
    assert refusals_on(a, 2) == ("not_on_node", True)
    row.evict(b)
    assert refusals_on(b, 0) == ("not_on_node", True)


def test_a_fetch_of_what_the_node_has_needs_no_bucket_and_drops_a_spent_snapshot(nodes, row):
    a, b = nodes
    row.launch(a)
    row.run(a, "echo kept > /workspace/file")
    row.suspend(a)
    state, _ = row.store(a)
    row.fetch(b, state, memory=False)
    objects.erase(row.bucket, state.id)
    row.fetch(a, state)
    assert row.status(a).outcome.snapshot
    row.fetch(a, state, memory=False)
    for node in nodes:
        assert row.launch(node).reason == "snapshot_spent"
        assert row.run(node, "cat /workspace/file") == "kept"
    row.suspend(b)
    assert refusal(row.fetch, b, state) == "state_missing"
    assert row.launch(b).memory


def test_a_running_session_is_stored_as_files_and_stays_frozen_without_a_lease(nodes, row):
    a, b = nodes
    row.launch(a)
    row.run(a, "echo early > /workspace/file")
    counting = row.start(a, "while sleep .01; do echo tick; done").outcome.command
    state, stored = row.store(a)
    assert (stored.running, stored.memory) == (True, False)
    row.run(a, "echo late > /workspace/file")

    row.lease(a, admitted=False)
    eventually(lambda: row.status(a).running.frozen)
    time.sleep(0.2)
    used = a.cpu_seconds(row.id.hex)
    row.store(a, state)
    time.sleep(0.2)
    assert row.status(a).running.frozen
    assert a.cpu_seconds(row.id.hex) - used < 0.002
    row.lease(a)
    assert row.run(a, "cat /workspace/file") == "late"

    row.fetch(b, state)
    objects.erase(row.bucket, state.id)
    row.fetch(b, state)
    assert (view(b, row, counting).outcome.state, row.status(b).outcome.phase) == ("lost", "suspended")
    assert row.launch(b, files_generation=1).reason == "recovered"
    (notice,) = b.call(GetNotices(row.id))
    assert notice["kind"] == "memory_lost"
    assert "while it was running" in notice["detail"]
    assert row.run(b, "cat /workspace/file") == "early"


def test_only_what_changed_in_a_large_volume_is_read_and_sent(nodes, row):
    a, b = nodes

    def read_bytes():
        with open(f"/proc/{a.pid('node')}/io") as counters:
            return int(counters.readline().split()[1])

    row.launch(a)
    row.run(a, "head -c 300M /dev/urandom > /workspace/large")
    first, _ = row.store(a)
    change = "dd if=/dev/urandom of=large bs=1k seek=100000 count=5 conv=notrunc; sha256sum large"
    digest, before = row.run(a, f"cd /workspace; {change}"), read_bytes()
    second, stored = row.store(a, first)
    assert stored.needs == [first.id]
    assert stored.size_bytes < 2 * MIB
    assert read_bytes() - before < 30 * MIB
    row.fetch(b, second, memory=False)
    row.launch(b)
    assert row.run(b, "cd /workspace; sha256sum large") == digest


def test_a_wake_neither_waits_for_an_upload_nor_changes_it(nodes, row, link):
    a, _ = nodes
    row.launch(a)
    row.run(a, "echo stored | tee /workspace/file > /tmp/file")
    row.suspend(a)
    base, _ = row.store(a)
    link.passing.clear()
    with a.client.start(request := row.store_request(base), SECONDS) as storing:
        eventually(lambda: list(a.layout.node.glob("transfers.new/*/record.json")))
        row.launch(a)
        row.run(a, "echo later | tee /workspace/file > /tmp/file")
        link.passing.set()
        assert storing.receive().memory
    row.suspend(a)
    for node in nodes:
        row.fetch(node, request.target)
    for node in nodes:
        assert row.launch(node).memory
        assert row.run(node, "cat /workspace/file /tmp/file").split() == ["stored"] * 2


def test_an_upload_ends_with_its_caller_and_a_fetch_does_not(nodes, row, link):
    a, b = nodes
    row.launch(a)
    row.suspend(a)
    state, _ = row.store(a)
    link.passing.clear()
    assert refusal(a.client.call, request := row.store_request(state), 1) == "node_slow"
    assert refusal(b.client.call, row.fetch_request(state), 0.2) == "node_slow"
    link.passing.set()
    eventually(lambda: row.status(b).outcome.snapshot and not leftovers(a))
    assert not objects.sizes(row.bucket, request.target.id)
    link.refusing = True
    assert refusal(row.store, a) == "storage_unavailable"


def test_a_node_that_is_killed_in_a_fetch_has_one_copy_or_the_other_or_refuses(nodes, row):
    a, b = nodes
    row.launch(a)
    states, chance = {}, random.Random(1)
    for word in ("old", "new"):
        row.run(a, f"echo {word} | tee /workspace/file > /tmp/file")
        row.suspend(a)
        states[word] = row.store(a)[0]
        row.launch(a)
    record = b.node_folder(row.id.hex) / "record.json"
    for _ in range(6):
        row.fetch(b, states["old"])
        with b.client.start(row.fetch_request(states["new"])):
            while '"nothing"' not in (text := record.read_text()) and str(states["new"].id) not in text:
                time.sleep(0.0005)
            time.sleep(chance.random() * 0.01)
            b.restart()
        assert not leftovers(b)
        if '"nothing"' in record.read_text():
            assert refusal(row.launch, b) == "not_on_node"
            row.fetch(b, states["new"])
        assert row.launch(b).memory
        assert row.run(b, "cat /workspace/file /tmp/file").split() == ["new"] * 2
        row.suspend(b)


def test_a_volume_from_a_backup_moves_as_it_is(nodes, row):
    a, b = nodes
    row.launch(a)
    row.run(a, "echo kept > /workspace/file")
    row.suspend(a)
    shutil.move(volume_of(a, row), a.layout.node / "gvisor" / row.id.hex / "volume-v2.ext4")
    row.fetch(b, row.store(a)[0])
    assert row.launch(b).memory
    assert row.run(b, "cat /workspace/file") == "kept"


def test_forks_on_another_node_share_one_fetch_of_their_checkpoint(nodes, row):
    a, b = nodes
    give_input(a, row)
    row.launch(a)
    row.run(a, "echo kept > /workspace/file; echo memory > /tmp/file")
    state, checkpoint = row.new_state(), uuid.uuid4()
    assert refusal(a.call, StoreCheckpoint(checkpoint, state)) == "not_on_node"
    a.call(TakeCheckpoint(row.id, checkpoint))
    assert a.call(StoreCheckpoint(checkpoint, state)).memory
    assert refusal(b.call, FetchCheckpoint(checkpoint, structs.replace(state, key=bytes(32)))) == "wrong_key"
    assert (
        refusal(row.fetch, b, state)
        == refusal(b.call, FetchCheckpoint(checkpoint, row.store(a)[0]))
        == "state_damaged"
    )
    assert not b.call(HasCheckpoint(checkpoint))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(b.call, [FetchCheckpoint(checkpoint, state)] * 8))
    objects.erase(row.bucket, state.id)
    b.call(FetchCheckpoint(checkpoint, state))
    fork = Row(row.bucket)
    assert fork.launch(b, seed=Seed(uuid.uuid4(), checkpoint)).memory
    assert fork.run(b, "cat /workspace/file /tmp/file /input/l").split() == ["kept", "memory", "given"]
    fork.order(b, Destroy)


def test_a_state_that_is_too_large_or_has_stray_links_changes_nothing(nodes, row):
    a, _ = nodes
    row.launch(a)
    row.suspend(a)
    count = shutil.disk_usage(a.layout.node).total // (16 * MIB) + 1000
    pieces = [Piece(index * 16 * MIB, 16 * MIB, b"digest") for index in range(count)]
    for code, *entries in (
        ("host_disk_full", Entry(b"volume.ext4", "file", size=2**60, pieces=pieces)),
        ("host_disk_full", Entry(b"record.json", "file", size=2**60, pieces=pieces)),
        ("state_damaged", Entry(b"commands", "link", target=b"..")),
        ("state_damaged", Entry(b"driver", "folder"), Entry(b"driver/run", "folder")),
    ):
        state = row.new_state()
        places = {b"digest": Place(state.id, "0" * 16 + ".pack", 0, 1)}
        manifests.write(state, Manifest(entries, places, {state.id: 1}))
        assert refusal(row.fetch, a, state) == code
    assert row.launch(a).memory


def test_a_microvm_moves_with_its_memory_or_while_it_runs_with_its_files(object_store, emulation):  # noqa: F811
    row = Row(bucket_at(object_store.port), driver="microvm", overhead_mb=512)
    settings = {"RUNTIMES": "microvm", "MICROVM_EMULATION": 1, "AGENT_TIMEOUT_SECONDS": 120}
    with BareNode(**settings) as a, BareNode(**settings) as b:
        give_input(a, row)
        row.launch(a)
        row.run(a, "echo kept > /workspace/file; echo memory > /dev/shm/file")
        running, _ = row.store(a)
        row.run(a, "echo later >> /workspace/file")
        row.suspend(a)
        row.fetch(b, row.store(a, running)[0])
        assert row.launch(b).memory
        found = row.run(b, "cat /workspace/file /dev/shm/file /input/l")
        assert found.split() == ["kept", "later", "memory", "given"]
        row.order(b, Destroy)
        row.fetch(a, running, memory=False)
        assert row.launch(a).reason == "recovered"
        assert row.run(a, "cat /workspace/file") == "kept"
