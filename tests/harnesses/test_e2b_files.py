"""Renames between filesystems, and signed URLs."""

import logging
from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from e2b import Sandbox

from console.common.logs import TextFormatter
from tests.client import Session, eventually

TREE = """
mkdir -p tree/deep/empty tree/sealed; cd tree
head -c 3000000 /dev/urandom > deep/random; echo run > 'a b'; echo sealed > sealed/file; : > $'\\xff'
truncate -s 5M sparse; ln 'a b' hard; ln -s 'a b' link; ln -s /absent dangling
chmod 751 'a b'; chmod 400 sealed/file; chmod 555 sealed; chmod 710 deep; touch -d 2001-02-03 deep deep/random
"""
LISTING = r"""
find . ! -type d -printf '%p %y %m %u %s %n %l %Ts\n' -o -printf '%p %m %u %Ts\n' | sort | cat -v
cat deep/random sparse hard | sha256sum
"""
DRAFTS = "find /workspace /output /home/user /tmp /var/tmp /run -name '.stockade-upload-*' 2>/dev/null; true"


def test_rename_crosses_every_filesystem_and_a_failure_changes_nothing(owner, sdk):
    sandbox = Sandbox.create(memory_mb=128)
    session, rename = Session(owner, sandbox.sandbox_id), sandbox.files.rename
    place, before = "/workspace/tree", session.sh(TREE + LISTING)
    for target in ("/home/user/new/tree", "/output/tree", "/tmp/tree", "/var/tmp/tree", "/workspace/tree"):
        assert rename(place, target).path == target
        assert session.sh(f"[ ! -e {place} ] && cd {target} || exit 1; {LISTING}") == before
        place = target

    session.sh("echo old > /output/file; mkdir -p /output/full/x pipes; mkfifo pipes/fifo")
    for source, target, words in [
        ("/workspace/tree", "/output/full", "not empty"),
        ("/workspace/tree", "/output/file", "Not a directory"),
        ("/workspace/tree/hard", "/output/full", "Is a directory"),
        ("/workspace/tree", "/input/tree", "Read-only|Permission denied"),
        ("/workspace/tree/sealed/file", "/output/file", "Permission denied"),
        ("/etc/passwd", "/output/file", "Permission denied"),
        ("/workspace/pipes", "/output/pipes", "FIFO"),
        ("/home", "/output/home", "mount point"),
    ]:
        with pytest.raises(e2b.SandboxException, match=words):
            rename(source, target)
    assert session.sh(f"cat /output/file; ls -A /output; cd tree; {LISTING}") == f"old\nfile\nfull\n{before}"

    assert rename("/workspace/tree/link", "/output/link").type == e2b.FileType.SYMLINK
    assert rename("/workspace/tree/hard", "/output/file", user="root").owner == "user"
    # A directory of the image is one that even its own filesystem cannot rename.
    rename("/etc/skel", "/etc/skeleton", user="root")
    session.sh("[ -e /etc/skeleton/.profile ] && [ ! -e /etc/skel ]")
    assert session.sh(f"cat /output/file; readlink /output/link; {DRAFTS}") == "run\na b"

    # /run holds a quarter of the memory.
    session.sh("mkdir big; head -c 33M /dev/zero | tr '\\0' x > big/file")
    with pytest.raises(e2b.SandboxException, match="No space left"):
        rename("/workspace/big", "/run/lock/big")
    assert session.sh(f"wc -c < big/file; ls /run/lock; {DRAFTS}") == str(33 * 2**20)


@pytest.mark.soak
@pytest.mark.parametrize("cause", ["change", "suspension", "killed sandbox"])
def test_a_rename_that_is_disturbed_loses_nothing(stack, owner, sdk, cause):
    sandbox = Sandbox.create()
    session = Session(owner, sandbox.sandbox_id)
    session.sh("mkdir many; cd many; for n in $(seq 3000); do echo $n > $n; done; sync")
    first = "ls /output/.stockade-upload-*/ 2>/dev/null | head -1"
    with ThreadPoolExecutor() as threads:
        moving = threads.submit(sandbox.files.rename, "/workspace/many", "/output/many", request_timeout=300)
        copied = eventually(lambda: session.sh(first))
        if cause == "change":
            session.sh(f"echo changed >> many/{copied}; echo late > many/late")
            assert session.publish()["artifacts"] == []
        elif cause == "suspension":
            session.suspend()
        else:
            stack.kill_sandbox(session.id)
            session.until(state="suspended")
        with pytest.raises(e2b.SandboxException, match="changed meanwhile" if cause == "change" else None):
            moving.result()
    eventually(lambda: not session.sh(DRAFTS))
    if cause == "change":
        assert session.sh("cat many/*; ls /output/many | wc -l") == f"{copied}\nchanged\nlate\n3000"
    else:
        assert session.sh("cat many/* | wc -l; ls /output") == "3000"


def test_a_signed_url_allows_one_thing_until_it_expires_or_is_revoked(stack, owner, sdk):
    sandbox, newer = Sandbox.create(), Sandbox.create()
    page = b"<script>alert(1)</script>"
    up, down = (
        sandbox.upload_url("a: ü.html", use_signature_expiration=600),
        sandbox.download_url("a: ü.html"),
    )
    with httpx.Client(trust_env=False) as http:
        assert http.post(up, files=[("file", ("other", page)), ("note", (None, "text"))]).status_code == 200
        got = http.get(down)
        assert (got.content, newer.files.exists("a: ü.html")) == (page, False)
        assert got.headers["Content-Type"] == "application/octet-stream"
        assert got.headers["Content-Disposition"].startswith("attachment")
        assert got.headers["Content-Security-Policy"].startswith("sandbox;")
        assert got.headers["Access-Control-Allow-Origin"] == "*"
        assert http.post(up, files={"picture": b""}).status_code == 400

        for method, url in [
            ("GET", up),
            ("POST", down),
            ("GET", down.replace("html", "txt")),
            ("GET", down + "&username=root"),
            ("GET", down[:-4]),
            ("POST", up + "0"),
            ("POST", up.partition("&signature_expiration")[0]),
        ]:
            assert http.request(method, url).status_code == 401, url
        assert "expired" in http.get(sandbox.download_url("a", use_signature_expiration=-5)).text
        stat = f"{stack.url}/filesystem.Filesystem/Stat?{down.partition('?')[2]}"
        assert http.post(stat, json={"path": "/"}).status_code == 401
        assert http.get(sandbox.download_url("/etc/shadow"), auth=("root", "")).status_code == 403
        assert http.get(sandbox.download_url("/etc/shadow", user="root")).status_code == 200

        stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed")
        assert "without review" in http.get(down).text
        assert http.post(up, files={"file": b"in"}).status_code == 200
        owner.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{owner.token_id}")
        assert [http.get(down).status_code, http.post(up, files={"file": b""}).status_code] == [401, 401]
    signature = down.partition("signature=")[2]
    assert signature not in stack.log + TextFormatter().format(logging.makeLogRecord({"msg": down}))
