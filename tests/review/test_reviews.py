import io
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import closing
from datetime import datetime, timedelta

import httpx
import pytest

from tests.client import eventually, refusal
from tests.stack import ROOT, resident_mb


def publish(session, script):
    session.sh(f"cd /output; {script}")
    return session.publish()["artifacts"]


def content(client, artifact, **options):
    return client.get(f"/artifacts/{artifact['id']}/content", **options)


def test_nobody_downloads_before_approval_and_another_tenant_never(stack, owner, session, reviewer):
    (artifact,) = publish(session, r"printf '\xef\xbb\xbfa;b\r\n1;2\r\n' > 'q1 é.csv'")
    path, outsider, teammate = (
        f"/artifacts/{artifact['id']}",
        stack.member(stack.tenant(), "manager"),
        stack.member(owner.tenant),
    )
    for client in (owner, reviewer, stack.operator):
        assert refusal(content(client, artifact)) == (403, "not_approved")
        assert refusal(client.get(f"/publications/{artifact['publication']}/content")) == (
            403,
            "not_approved",
        )
    assert (
        refusal(owner.get(f"{path}/preview"))
        == refusal(owner.review("approve", artifact))
        == (403, "reviewer_required")
    )
    assert (
        reviewer.ok("GET", f"{path}/preview").items()
        >= {"kind": "table", "header": ["a", "b"], "rows": [["1", "2"]]}.items()
    )
    assert reviewer.get(session.path).status_code == 404

    assert (
        reviewer.review("approve", artifact, note="fine").json()["artifacts"][0]["decided_by"]
        == reviewer.username
    )
    download = content(owner, artifact)
    assert download.content == b"\xef\xbb\xbfa;b\r\n1;2\r\n"
    assert download.headers["Content-Disposition"] == "attachment; filename*=utf-8''q1%20%C3%A9.csv"
    assert (download.headers["Content-Type"], download.headers["X-Content-Type-Options"]) == (
        "application/octet-stream",
        "nosniff",
    )
    for client in (outsider, teammate):
        assert content(client, artifact).status_code == client.review("withdraw", artifact).status_code == 404
        assert client.ok("GET", "/artifacts")["items"] == []

    reviewer.review("withdraw", artifact).raise_for_status()
    assert refusal(content(owner, artifact)) == (403, "not_approved")
    trail = [
        (event["kind"], event["actor"]) for event in session.events() if event["kind"].startswith("artifact_")
    ]
    assert trail == [
        ("artifact_previewed", reviewer.username),
        ("artifact_approved", reviewer.username),
        ("artifact_downloaded", owner.username),
        ("artifact_withdrawn", reviewer.username),
    ]


def test_a_review_is_all_or_nothing_and_for_one_digest(session, reviewer):
    first, second = publish(session, "echo 1 > a; echo 2 > b")
    assert refusal(reviewer.review("approve", first, second | {"sha256": first["sha256"]})) == (
        409,
        "digest_mismatch",
    )
    (newer,) = publish(session, "echo 3 > b")
    assert refusal(reviewer.review("approve", first, second)) == (409, "already_decided")
    assert len(reviewer.ok("GET", "/artifacts?state=pending")["items"]) == 2
    reviewer.review("approve", first, newer).raise_for_status()
    (third,) = publish(session, "echo 4 > b")
    changes = reviewer.ok("GET", f"/artifacts/{third['id']}/preview/diff")
    assert [(line["kind"], line["text"]) for line in changes["lines"]] == [("removed", "3"), ("added", "4")]
    reviewer.review("reject", third).raise_for_status()
    assert (publish(session, "true"), content(reviewer, newer).content) == ([], b"3\n")


def test_self_review_service_members_and_auto_approval(stack):
    tenant = stack.tenant("reviewed")
    manager = stack.member(tenant, "manager")
    session = manager.session()
    (artifact,) = publish(session, "echo 1 > a.txt")
    assert refusal(manager.review("approve", artifact)) == (403, "self_review")
    service = stack.member(tenant, "manager", service=True)
    assert refusal(service.review("approve", artifact)) == (403, "reviewer_required")

    stack.operator.ok("PATCH", f"/tenants/{tenant}", self_review=True, auto_approve=True)
    manager.review("approve", artifact).raise_for_status()
    clean, flagged = publish(session, "echo 1 > b.txt; cp /bin/true c.txt")
    assert (clean["state"], clean["decided_by"], flagged["state"]) == ("approved", "system", "pending")
    assert flagged["findings"]


def test_ranges_and_the_zip(owner, session, reviewer):
    rejected, digits, odd, empty = publish(
        session, r"echo no > a; mkdir d; printf 0123456789 > d/n; echo x > 'e..\..\evil'; touch z"
    )
    reviewer.review("approve", digits, odd, empty).raise_for_status()
    reviewer.review("reject", rejected).raise_for_status()
    for asked, status, expected in [
        ("2-4", 206, b"234"),
        ("7-", 206, b"789"),
        ("-2", 206, b"89"),
        ("8-99", 206, b"89"),
        ("0-1,4-5", 200, b"0123456789"),
    ]:
        response = content(owner, digits, headers={"Range": f"bytes={asked}"})
        assert (response.status_code, response.content) == (status, expected)
    assert content(owner, digits, headers={"Range": "bytes=2-4"}).headers["Content-Range"] == "bytes 2-4/10"
    assert refusal(content(owner, digits, headers={"Range": "bytes=10-"})) == (416, "bad_range")
    assert content(owner, empty).content == b""
    archive = zipfile.ZipFile(io.BytesIO(owner.get(f"/publications/{digits['publication']}/content").content))
    assert {name: archive.read(name) for name in archive.namelist()} == {
        "d/n": b"0123456789",
        "e.._.._evil": b"x\n",
        "z": b"",
    }


def test_a_large_download_is_flat_and_stops_when_approval_is_withdrawn(stack, owner, session, reviewer):
    (artifact,) = publish(session, "head -c 200M /dev/zero > big")
    reviewer.review("approve", artifact).raise_for_status()
    before = resident_mb(stack.pid("web"))
    with owner.stream("GET", f"/publications/{artifact['publication']}/content") as download:
        sizes = [(len(chunk), resident_mb(stack.pid("web"))) for chunk in download.iter_bytes(2**22)]
    assert sum(size for size, _ in sizes) > artifact["size"]
    assert max(memory for _, memory in sizes) < before + 30
    with owner.stream("GET", f"/artifacts/{artifact['id']}/content") as download:
        chunks = download.iter_bytes(2**20)
        next(chunks)
        reviewer.review("withdraw", artifact).raise_for_status()
        with pytest.raises(httpx.RemoteProtocolError):
            [time.sleep(0.1) for _ in chunks]


AGE_AND_TIDY = """
import datetime, sys, django
django.setup()
from django.db.models import F
from sessions import models, tasks
earlier = {name: F(name) - datetime.timedelta(days=int(sys.argv[2])) for name in ("created_at", "decided_at")}
models.Artifact.objects.filter(session=sys.argv[1]).update(**earlier)
tasks.tidy()
tasks.free_storage()
"""


def test_retention_starts_at_the_decision_and_keeps_the_record(stack, owner, session, reviewer):
    def pass_days(days):
        env = stack.env | {"DJANGO_SETTINGS_MODULE": "console.settings"}
        command = [sys.executable, "-c", AGE_AND_TIDY, session.id, str(days)]
        subprocess.run(command, cwd=ROOT, env=env, check=True)

    def is_stored(artifact):
        return any(stack.layout.data.glob(f"blobs/v1/*/*/{artifact['sha256']}"))

    old, late = publish(session, f"(echo {session.id}; head -c 40M /dev/zero) > a; echo late > b")
    assert old["expires_at"] is None
    (old,) = reviewer.review("approve", old).json()["artifacts"]
    assert datetime.fromisoformat(old["expires_at"]) - datetime.fromisoformat(old["decided_at"]) == timedelta(
        90
    )
    pass_days(89)
    with owner.stream("GET", f"/artifacts/{old['id']}/content") as download:
        pass_days(2)
        assert refusal(content(owner, old)) == (410, "artifact_expired")
        assert is_stored(old)
        assert len(download.read()) == old["size"]
    with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database, database:
        # Or its transfer would take a minute to lapse.
        tenant = "SELECT id FROM sandboxes_tenant WHERE slug = ?"
        lapse = f"UPDATE sandboxes_transfer SET expires_at = '2001-01-01' WHERE tenant_id = ({tenant})"
        assert database.execute(lapse, [owner.tenant]).rowcount == 1
    reviewer.review("approve", late).raise_for_status()
    pass_days(89)
    eventually(lambda: not is_stored(old))
    assert content(owner, late).content == b"late\n"
    assert [artifact["path"] for artifact in publish(session, "true")] == ["a"]
