import hashlib
import os
import random
import socket
from contextlib import contextmanager

import pytest
from websockets.exceptions import InvalidStatus

from tests.client import eventually, refusal
from tests.marks import soak
from tests.stack import resident_mb

NAMES = [
    "a b",
    'it\'s "quoted"',
    "$(touch pwned)",
    "two\nlines",
    "отчёт 報告.txt",
    "-rf",
    "100%&#?+",
    "x" * 255,
]


def put(session, path, content):
    return session.request("PUT", "/files", params={"path": path}, content=content)


def get(session, path, **params):
    return session.request("GET", "/files", params={"path": path, **params})


def listing(session, path, **params):
    return session.request("GET", "/directory", params={"path": path, **params}).json()


def test_files_of_every_size_and_name_are_stored_whole(session):
    for name, size in zip(NAMES, [0, 18_000, 120_000, 1, 3_000_000, 2, 3, 4], strict=True):
        content = random.Random(size).randbytes(size)
        path, digest = f"/workspace/new/dir/{name}", hashlib.sha256(content).hexdigest()
        assert put(session, path, content).json() == {"path": path, "size": size, "sha256": digest}
        assert session.sh('sha256sum < "$F"; stat -c %U "$F"', env={"F": path}) == f"{digest}  -\nuser"
        download = get(session, path)
        assert download.content == content
        assert download.headers["Content-Disposition"].startswith("attachment")
        assert download.headers["X-Content-Type-Options"] == "nosniff"
    assert [entry["name"] for entry in listing(session, "new/dir")["items"]] == sorted(NAMES, key=str.encode)
    assert session.sh("ls -A") == "new"


def test_200_mb_goes_both_ways_in_flat_memory(stack, session):
    block, sent, received = random.Random(1).randbytes(1_000_000), hashlib.sha256(), hashlib.sha256()
    put(session, "warm", block)
    get(session, "warm")
    before = {name: resident_mb(stack.pid(name)) for name in ("web", "node")}
    growth = []

    def measure():
        growth.extend(resident_mb(stack.pid(name)) - size for name, size in before.items())

    def blocks():
        for _ in range(200):
            sent.update(block)
            measure()
            yield block

    assert put(session, "big", blocks()).json()["sha256"] == sent.hexdigest()
    with session.client.stream("GET", f"{session.path}/files?path=big") as download:
        for chunk in download.iter_bytes(1_000_000):
            received.update(chunk)
            measure()
    assert received.hexdigest() == sent.hexdigest()
    assert max(growth) < 25


def drafts(session):
    return session.sh("find /workspace /output ~ -name '.stockade-upload-*'").split()


@contextmanager
def unfinished_upload(stack, session, path):
    with socket.create_connection(("127.0.0.1", stack.port)) as connection:
        head = f"PUT /api/v1{session.path}/files?path={path} HTTP/1.1\r\nHost: localhost\r\n"
        head += "Content-Length: 1000\r\n"
        connection.sendall(f"{head}Authorization: Bearer {session.client.token}\r\n\r\npart".encode())
        eventually(lambda: any(name.startswith(os.path.dirname(path)) for name in drafts(session)))
        yield


def test_an_upload_that_is_cut_off_leaves_the_old_file(stack, session):
    session.sh("printf old > file; chmod 750 file")
    with unfinished_upload(stack, session, "/workspace/file"):
        pass
    eventually(lambda: not drafts(session))
    assert get(session, "file").content == b"old"
    put(session, "file", b"new")
    assert session.sh("stat -c %a file; cat file") == "750\nnew"
    assert not drafts(session)


@pytest.mark.parametrize("cause", ["client", "killed sandbox", *soak("suspension", "killed node")])
def test_an_interrupted_upload_is_never_published_and_is_erased(stack, session, cause):
    put(session, "/output/deep/whole", b"whole")
    with unfinished_upload(stack, session, "/output/deep/half"):
        if cause == "killed node":
            stack.kill("node")
        elif cause == "suspension":
            session.suspend()
        elif cause == "killed sandbox":
            # As an earlier agent leaves one.
            session.sh("touch /output/.stockade-upload-0123456789ab")
            stack.kill_sandbox(session.id)
            session.until(state="suspended")
        published = session.publish()
    artifacts = session.client.ok("GET", f"/artifacts?session={session.id}")["items"]
    assert [artifact["path"] for artifact in artifacts] == ["deep/whole"]
    skipped = {each["reason"] for each in published["skipped"]}
    assert skipped == ({"unfinished_upload"} if cause in ("client", "killed sandbox") else set())
    eventually(lambda: not drafts(session))


def test_a_download_that_is_interrupted_does_not_look_whole(session):
    session.sh("head -c 100000000 /dev/zero > big")
    with session.client.stream("GET", f"{session.path}/files?path=big") as download:
        chunks = download.iter_bytes()
        next(chunks)
        session.suspend()
        with pytest.raises(Exception, match="without sending complete message body"):
            list(chunks)


def test_file_calls_have_only_the_users_rights_inside_the_sandbox(stack, session):
    host_file = stack.layout.data / "secret.key"
    session.sh(f"ln -s {host_file} host; ln -s /etc/shadow shadow; mkfifo pipe; mkdir dir; touch dir/file")
    for response, expected in [
        (get(session, "host"), (404, "file_not_found")),
        (get(session, f"../../..{host_file}"), (404, "file_not_found")),
        (get(session, "shadow"), (403, "permission_denied")),
        (get(session, "pipe"), (409, "not_a_file")),
        (get(session, "/dev/zero"), (409, "not_a_file")),
        (get(session, "dir"), (409, "is_a_directory")),
        (get(session, ""), (422, "invalid")),
        (get(session, "x" * 300), (422, "bad_path")),
        (put(session, "/etc/passwd", b"x"), (403, "permission_denied")),
        (put(session, "/.stockade/x", b"x"), (403, "permission_denied")),
        (put(session, "dir", b"x"), (409, "is_a_directory")),
        (put(session, "dir/file/below", b"x"), (409, "not_a_directory")),
        (session.request("GET", "/directory?path=/root"), (403, "permission_denied")),
        (session.request("DELETE", "/files?path=dir"), (409, "directory_not_empty")),
    ]:
        assert refusal(response) == expected, response.request.url
    assert get(session, "missing").json()["detail"] == "/workspace/missing: No such file or directory."


def test_listing_pages_and_deleting(session):
    session.sh(r"mkdir -p d/sub; cd d; touch $(seq -w 700) $'bad\xff'; ln -s /home/user link; touch ~/kept")
    names, page = [], {"next": ""}
    while page["next"] is not None:
        page = listing(session, "d", cursor=page["next"], limit=300)
        names += [(entry["name"], entry["type"], entry["target"]) for entry in page["items"]]
    assert names[:700] == [(f"{number:03}", "file", None) for number in range(1, 701)]
    assert names[700:] == [
        ("bad\\xff", "file", None),
        ("link", "symlink", "/home/user"),
        ("sub", "directory", None),
    ]
    session.ok("DELETE", "/files?path=d&recursive=true")
    assert session.sh("ls . ~/kept") == "/home/user/kept\n\n.:"


def test_a_listing_goes_on_through_changes_and_the_next_one_is_fresh(session):
    session.sh("mkdir d; cd d; touch $(seq 10 39)")
    first = listing(session, "d", limit=10)
    session.sh("cd d; rm 1? 2?; touch 00")
    second = listing(session, "d", limit=5, cursor=first["next"])
    assert [entry["name"] for entry in second["items"]] == ["30", "31", "32", "33", "34"]
    assert [entry["name"] for entry in listing(session, "d", limit=2)["items"]] == ["00", "30"]
    session.sh("chmod 300 d")
    assert listing(session, "d", cursor=second["next"])["code"] == "permission_denied"


def test_text_is_safe_and_bounded(session):
    session.sh(r"printf 'a\e[2Jb' > short; seq 200000 > long")
    assert get(session, "short", **{"as": "text"}).json()["text"] == r"a\x1b[2Jb"
    long = get(session, "long", **{"as": "text"}).json()
    assert long["truncated"]
    assert long["text"].startswith("1\n2\n")
    assert long["text"].endswith("199999\n200000\n")
    assert len(long["text"]) < 270_000


def test_a_port_is_one_tcp_connection(session):
    session.sh("head -c 5000000 /dev/urandom > page; python3 -m http.server 8000 >/dev/null 2>&1 &")
    session.sh("until curl -so /dev/null localhost:8000; do sleep 0.1; done")
    session.suspend()
    with session.client.websocket(f"/ws/sessions/{session.id}/ports/8000") as connection:
        connection.send(b"GET /page HTTP/1.0\r\n\r\n")
        body = b"".join(connection).partition(b"\r\n\r\n")[2]
    assert hashlib.sha256(body).hexdigest() == session.sh("sha256sum page").split()[0]
    with pytest.raises(InvalidStatus, match="409"):
        session.client.websocket(f"/ws/sessions/{session.id}/ports/8001")


def test_reviewed_exports_close_every_raw_route(stack):
    session = stack.member(stack.tenant("reviewed"), "manager").session()
    done = session.run("echo secret | tee file")
    assert put(session, "other", b"in is fine").status_code == 200
    assert refusal(get(session, "file")) == (403, "review_required")
    assert refusal(session.request("GET", f"/commands/{done['id']}/output")) == (403, "review_required")
    with pytest.raises(InvalidStatus, match="403"):
        session.client.websocket(f"/ws/sessions/{session.id}/ports/8000")
    assert get(session, "file", **{"as": "text"}).json()["text"] == "secret\n"
