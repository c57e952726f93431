"""Stored bytes count against their tenant's quota until they are gone, and go promptly."""

import hashlib
import os
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from tests.capacity.support import set_quota, usage
from tests.client import eventually, refusal
from tests.content.support import send, upload, zip_of

MIB = 1024 * 1024


def is_stored(stack, content):
    digest = hashlib.sha256(content).hexdigest()
    if bucket := getattr(stack, "bucket", None):
        return any(key.endswith(digest) for key in bucket.keys("blobs"))
    return any(stack.layout.blobs.glob(f"v1/*/*/{digest}"))


def begin_upload(stack, owner, framing, start):
    connection = socket.create_connection(("127.0.0.1", stack.port))
    lines = ["POST /api/v1/uploads?name=a HTTP/1.1", f"Host: 127.0.0.1:{stack.port}", framing]
    lines.append(f"Authorization: {owner.headers['Authorization']}")
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + start)
    return connection


def test_a_deleted_upload_gives_its_disk_back_at_once(stack, owner):
    set_quota(stack, owner, storage_mb=31)
    for number in range(10):
        made = upload(owner, content := bytes([number]) * 30 * MIB)
        assert is_stored(stack, content)
        owner.ok("DELETE", f"/uploads/{made['id']}")
        eventually(lambda: usage(stack, owner)["storage_mb"] == 0)
        assert not is_stored(stack, content)


def test_content_stays_for_whoever_else_has_it(stack, owner):
    other, content = stack.member(stack.tenant()), os.urandom(20).hex().encode()
    first, second, theirs = (upload(client, content) for client in (owner, owner, other))
    for deleted, client, kept in ((first, owner, second), (second, other, theirs)):
        owner.ok("DELETE", f"/uploads/{deleted['id']}")
        assert client.ok("GET", f"/uploads/{kept['id']}/preview")["text"] == content.decode()


def test_uploads_count_while_they_arrive(stack, owner):
    set_quota(stack, owner, storage_mb=10)
    with ExitStack() as connections:
        for _ in range(4):
            connections.enter_context(begin_upload(stack, owner, f"Content-Length: {2 * MIB}", b"start"))
        chunk = b"100000\r\n" + bytes(MIB) + b"\r\n"
        connections.enter_context(begin_upload(stack, owner, "Transfer-Encoding: chunked", chunk))
        eventually(lambda: usage(stack, owner)["temporary_bytes"] >= 9 * MIB)
        for body in (bytes(2 * MIB), iter([bytes(2 * MIB)])):
            assert refusal(send(owner, body)) == (429, "storage_quota")
        assert refusal(send(owner, zip_of({"a": bytes(2 * MIB)}), unpack=True)) == (429, "storage_quota")
    eventually(lambda: usage(stack, owner)["storage_mb"] == 0)
    # All of the quota can be used, and a repeat needs none.
    replies = [upload(owner, iter([bytes(10 * MIB)]), headers={"Idempotency-Key": "once"}) for _ in range(2)]
    assert replies[0] == replies[1]


def test_a_failed_publication_leaves_nothing(stack, owner, session):
    session.sh(f"(echo {session.id}; head -c 8M /dev/zero) > /output/big")
    session.suspend()
    used = eventually(lambda: (now := usage(stack, owner))["snapshot_bytes"] and now)
    set_quota(stack, owner, storage_mb=used["storage_mb"] + 4)
    assert session.ok("POST", "/publications")["reason"] == "storage_quota"
    eventually(lambda: not usage(stack, owner)["temporary_bytes"])
    assert not is_stored(stack, f"{session.id}\n".encode() + bytes(8 * MIB))
    assert not any(stack.node_folder(session.id).glob("exports/*"))
    with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database:
        rows = "SELECT id FROM sandboxes_artifact WHERE session_id = ?"
        assert database.execute(rows, [session.id.replace("-", "")]).fetchall() == []


def test_uploads_of_one_content_survive_each_others_deletion(stack, owner):
    def upload_read_and_delete(_):
        made = upload(owner, b"the same")
        assert owner.ok("GET", f"/uploads/{made['id']}/preview")["text"] == "the same"
        owner.ok("DELETE", f"/uploads/{made['id']}")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(upload_read_and_delete, range(30)))
    eventually(lambda: not usage(stack, owner)["storage_mb"])
    assert not is_stored(stack, b"the same")
