"""Real nodes with no console, which a test gives orders to as the worker would."""

import os
import time
import uuid
from dataclasses import replace

import pytest

from runtimes.protocol.bucket import Bucket, EvictSession, FetchSession, StateRef, StoreSession
from runtimes.protocol.client import NodeClient
from runtimes.protocol.commands import StartCommand
from runtimes.protocol.errors import NodeError
from runtimes.protocol.leases import GrantLeases, Lease
from runtimes.protocol.lifecycle import GetStatuses, Launch, Suspend
from runtimes.protocol.node import GetProcessInfo
from runtimes.protocol.programs import Argv
from runtimes.protocol.specs import Limits, Spec
from tests.nodes.fleet import _Processes
from tests.scale.services import PASSWORD
from tests.stack import Stack

SPEC = Spec("default", "", Limits(cpus=1, memory_mb=512, disk_mb=2048, processes=256, output_mb=16), {}, True)
SECONDS = 300


def bucket_at(port):
    return Bucket(
        "stockade", f"{uuid.uuid4().hex}/", f"http://127.0.0.1:{port}", "us-east-1", "key", PASSWORD
    )


def refusal(call, *arguments, **options):
    with pytest.raises(NodeError) as refused:
        call(*arguments, **options)
    return refused.value.code


class BareNode(_Processes, Stack):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.processes, self.client = {}, NodeClient(self.layout.node_socket)

    def start(self):
        self.layout.node_socket.unlink(missing_ok=True)
        self.spawn("node")
        self.wait_for("node", self.layout.node_socket.exists)

    def restart(self):
        self.end("node")
        self.start()

    def call(self, request):
        return self.client.call(request, SECONDS)

    def __exit__(self, *_):
        self.end("node")
        super().__exit__()


class Row:
    """What the database would know of a session."""

    def __init__(self, bucket, **spec):
        self.id, self.bucket, self.key, self.spec = (
            uuid.uuid4(),
            bucket,
            os.urandom(32),
            replace(SPEC, **spec),
        )
        self.generation = self.operation = self._revision = 0

    def new_state(self):
        return StateRef(self.bucket, uuid.uuid4(), self.key)

    def lease(self, node, **fields):
        self._revision += 1
        lease = Lease(self.generation, self._revision, time.time() + 600, **fields)
        node.call(GrantLeases(node.call(GetProcessInfo()).run, {self.id: lease}))

    def order(self, node, kind, *arguments, **fields):
        self.operation += 1
        return node.call(kind(self.id, self.generation, self.operation, *arguments, **fields))

    def launch(self, node, **fields):
        self.generation += 1
        self.lease(node)
        outcome = self.order(node, Launch, self.spec, **fields)
        assert outcome.phase == "running", outcome
        return outcome.launched

    def suspend(self, node):
        assert self.order(node, Suspend).snapshot

    def status(self, node):
        return node.call(GetStatuses([self.id], settled=True))[self.id]

    def start(self, node, script, wait_seconds=0):
        program = Argv(argv=["bash", "-c", script])
        fields = {"generation": self.generation, "command": uuid.uuid4(), "preview_bytes": 10_000}
        return node.call(StartCommand(self.id, program=program, wait_seconds=wait_seconds, **fields))

    def run(self, node, script):
        view = self.start(node, script, SECONDS)
        assert view.outcome.exit_code == 0, view
        return view.stdout[0].decode().strip()

    def store_request(self, base=None):
        return StoreSession(self.id, self.generation, self.operation, self.new_state(), base and base.id)

    def store(self, node, base=None):
        request = self.store_request(base)
        return request.target, node.call(request)

    def fetch_request(self, state, memory=True, whole=True):
        return FetchSession(self.id, self.generation, self.operation, state, memory, whole)

    def fetch(self, node, state, **options):
        node.call(self.fetch_request(state, **options))

    def evict(self, node):
        self.operation += 1
        node.call(EvictSession(self.id, self.operation - 1))
