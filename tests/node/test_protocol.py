"""The node's protocol: malformed requests, what the agent is sent, and what the last release stored."""

import asyncio
import importlib
import json
import pkgutil
import random
import sqlite3
import uuid
from contextlib import closing
from dataclasses import asdict

import pytest

import runtimes.protocol
from runtimes.channel.frames import Kind, encode, pack, unpack
from runtimes.node.calls.dispatch import HANDLERS
from runtimes.protocol import wire
from runtimes.protocol.errors import NodeError
from runtimes.protocol.events import CommandOutcome, EgressDenied, ReadJournal
from runtimes.protocol.files import ReadFile, Remove
from runtimes.protocol.lifecycle import Launch, Suspend
from runtimes.protocol.messages import Request
from runtimes.protocol.records import Cause, Record
from tests.drivers.fakes import SPEC, FakeRuntime, in_a_loop, node_on

ID = uuid.UUID(int=1).hex


def concrete(kind):
    return {leaf for each in kind.__subclasses__() for leaf in concrete(each)} or {kind}


def test_every_request_has_a_handler():
    for module in pkgutil.iter_modules(runtimes.protocol.__path__):
        importlib.import_module(f"runtimes.protocol.{module.name}")
    assert concrete(Request) == HANDLERS.keys()


async def refusal_of(folder, body, kind=b"J"):
    with wire.short_address(folder / "node.sock") as address:
        reader, writer = await asyncio.open_unix_connection(address)
    writer.write(wire.HEADER.pack(kind, len(body)) + body)
    with closing(wire.Connection(reader, writer)) as connection, pytest.raises(NodeError) as refusal:
        await connection.receive(object)
    return refusal.value


MALFORMED = {
    "Expecting": b"{",
    "recursion": b"[" * 100_000,
    "got `array`": b"[]",
    "'Nothing'": b'{"call": "Nothing"}',
    "missing required field `session`": b'{"call": "KeepRunning"}',
    "Invalid UUID": b'{"call": "KeepRunning", "session": "../../etc"}',
    "unknown field `force`": b'{"call": "GetHost", "force": true}',
    "$.cursor": b'{"call": "ReadJournal", "journal_id": "", "cursor": "1"}',
}


@in_a_loop
async def test_a_malformed_request_gets_an_error_that_names_the_cause(tmp_path, caplog):
    rng, whole = random.Random(14), wire.encode(Launch(uuid.uuid4(), 1, 1, SPEC))[wire.HEADER.size :]
    async with node_on(FakeRuntime(), tmp_path) as node:
        for cause, body in MALFORMED.items():
            refusal = await refusal_of(tmp_path, body)
            assert (refusal.code, cause in refusal.detail) == ("bad_message", True), refusal.detail
        for _ in range(100):
            body = rng.choice([whole[: rng.randrange(len(whole))], rng.randbytes(20)])
            assert (await refusal_of(tmp_path, body, rng.choice([b"J", b"B", b"E"]))).code == "bad_message"
        assert (await node.order(Launch, 1, 1)).phase == "running"
    assert [record for record in caplog.records if record.exc_info] == []


@in_a_loop
async def test_the_agent_gets_requests_in_the_form_that_old_agents_read(tmp_path):
    runtime, opened = FakeRuntime(), []

    def refuse(frame):
        opened.append(unpack(frame.payload))
        return encode(frame._replace(kind=Kind.RESULT, payload=pack({"error": {"code": "no_bash"}})))

    runtime.on_open = refuse
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 1, 1)
        for work in (
            node.call(ReadFile(node.session, "/\udcff")),
            node.call(Remove(node.session, path="/a", recursive=True)),
            node.run(),
        ):
            with pytest.raises(NodeError):
                await work
    assert opened[:2] == [
        {"type": "read_file", "path": "/\udcff", "user": "user", "offset": 0},
        {"type": "remove", "path": "/a", "user": "user", "attributes": "", "recursive": True},
    ]
    assert opened[2].items() >= {"type": "command", "argv": ["true"], "user": "user", "stdin": False}.items()
    assert "pty" not in opened[2]


@in_a_loop
async def test_a_record_of_the_first_release_is_read_and_its_outcome_repeated(tmp_path):
    stopped = {"reason": "snapshot_failed", "detail": "Why."}
    outcome = {"phase": "suspended", "snapshot": False, "stopped": stopped, "snapshot_error": "Why."}
    stored = {"phase": "suspended", "generation": 1, "operation": 2, "outcome": outcome, "spec": asdict(SPEC)}
    stored |= {"origin": {}, "launched": {}, "stopped": stopped, "boot_id": "", "hold_until": 0, "format": 1}
    async with node_on(FakeRuntime(), tmp_path) as node:
        (folder := tmp_path / "node/sessions" / node.session.hex).mkdir()
        (folder / "record.json").write_text(json.dumps(stored))
        repeated = await node.order(Suspend, 1, 2)
    assert (repeated.stopped, repeated.snapshot_error) == (Cause("snapshot_failed", "Why."), "Why.")
    (folder / "record.json").write_text(json.dumps(stored | {"phase": "ended", "spec": {}, "stopped": {}}))
    Record.load(folder).save(folder)
    assert json.loads((folder / "record.json").read_text()).items() >= {"spec": {}, "stopped": {}}.items()


@in_a_loop
async def test_the_first_releases_journal_is_read_past_a_damaged_entry(tmp_path):
    common = {"session": ID, "at": 1.5, "generation": 1}
    finished = {"kind": "command_finished", "command": ID, "state": "exited", "exit_code": 3}
    denied = {"kind": "egress_denied", "host": "example.com", "port": 443, "reason": "no_rule", "count": 2}
    bodies = [json.dumps(common | finished), "{", json.dumps(common | denied), json.dumps(common)]
    async with node_on(FakeRuntime(), tmp_path) as node:
        with closing(sqlite3.connect(tmp_path / "node/journal-v1.sqlite3")) as journal, journal:
            journal.executemany("INSERT INTO entries (body) VALUES (?)", [[body] for body in bodies])
        page = await node.call(ReadJournal("", 0))
        assert (await node.call(ReadJournal(page.journal_id, page.cursor))).cursor is None
    assert [entry.event for entry in page.entries] == [
        CommandOutcome(uuid.UUID(ID), "exited", 3),
        EgressDenied("example.com", 443, "no_rule", 2),
    ]
