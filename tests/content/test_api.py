import codecs
import hashlib
import os
import subprocess

from tests.client import refusal
from tests.content.support import paths, send, tar_entry, tar_of, upload, zip_of
from tests.core.test_other_tenant import signed_in
from tests.stack import resident_mb

MIB = 1024 * 1024


def stored(stack):
    return {path for path in (stack.layout.data / "blobs").rglob("*") if path.is_file()}


def preview(client, made, **query):
    response = client.get(f"/uploads/{made['id']}/preview", params=query)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_file_is_uploaded_listed_read_and_deleted_with_a_trail(stack):
    manager = stack.member(stack.tenant(), "manager")
    made = upload(manager, b"a,b\r\n1,2\r\n", "q1 totals.csv")
    digest, path = hashlib.sha256(b"a,b\r\n1,2\r\n").hexdigest(), f"/uploads/{made['id']}"
    assert made["files"] == [
        {"path": "q1 totals.csv", "size": 10, "sha256": digest, "executable": False, "target": None}
    ]
    assert manager.ok("GET", path) == made
    assert [item["id"] for item in manager.ok("GET", "/uploads")["items"]] == [made["id"]]
    assert preview(manager, made)["text"] == "a,b\n1,2\n"
    assert manager.ok("GET", "/sessions")["items"] == []
    manager.ok("DELETE", path)
    assert refusal(manager.get(path)) == (404, "not_found")
    events = [event for event in manager.ok("GET", "/events")["items"] if "upload" in event["detail"]]
    assert {event["kind"] for event in events} == {"upload_created", "upload_previewed", "upload_deleted"}


def test_a_git_archive_loses_its_top_folder_unless_asked(owner, tmp_path):
    (tmp_path / "données.csv").write_text("1\n")
    (tmp_path / "run.sh").write_text("true\n")
    (tmp_path / "run.sh").chmod(0o755)
    git = "git -c user.name=t -c user.email=t@example.com -c commit.gpgsign=false"
    subprocess.run(
        f"{git} init -q && {git} add . && {git} commit -qm one", shell=True, cwd=tmp_path, check=True
    )
    for form in ("zip", "tar", "tar.gz"):
        command = ["git", "archive", f"--format={form}", "--prefix=app-main/", "HEAD"]
        data = subprocess.check_output(command, cwd=tmp_path)
        made = upload(owner, data, "no-suffix", unpack=True)
        assert made["stripped_folder"] == "app-main"
        assert {f["path"]: f["executable"] for f in made["files"]} == {"données.csv": False, "run.sh": True}
        assert preview(owner, made, path="run.sh")["text"] == "true\n"
    kept = upload(owner, data, unpack=True, keep_top_folder=True)
    assert (kept["stripped_folder"], paths(kept)) == (None, ["app-main/données.csv", "app-main/run.sh"])
    assert paths(upload(owner, data, "app.tgz")) == ["app.tgz"]


def test_a_refused_archive_names_the_entry_and_leaves_nothing(stack, owner):
    before, good = stored(stack), {"good.txt": os.urandom(20)}
    for entry, data in {
        "../evil": zip_of(good | {"../evil": b"x"}),
        "/etc/evil": tar_of(good | {"/etc/evil": b"x"}),
        "link": tar_of(good | {tar_entry("link", type=b"2", linkname="../good.txt"): b""}),
        "bomb": zip_of(good | {"bomb": bytes(20 * MIB)}),
    }.items():
        response = send(owner, data, unpack=True)
        assert refusal(response) == (422, "bad_archive")
        assert f'"{entry}"' in response.json()["detail"]
    assert stored(stack) <= before
    assert owner.ok("GET", "/uploads")["items"] == []


def test_wrong_parameters_are_named(owner):
    for name in ("", "..", "a/b", "a\\b", "a\0", "é" * 128):
        assert send(owner, b"x", name).json()["field"] == "name"
    assert send(owner, b"x", unpack=True, name_encoding="unicode_escape").json()["field"] == "name_encoding"
    assert owner.post("/uploads?name=a", files={"file": b"x"}).json()["field"] == "Content-Type"
    made = upload(owner, zip_of({"a": b"", "b": b""}), unpack=True)
    address = f"/uploads/{made['id']}/preview"
    assert owner.get(address).json()["field"] == "path"
    assert owner.get(f"{address}?path=a&encoding=hex").json()["field"] == "encoding"
    assert refusal(owner.get(f"{address}?path=../a")) == (404, "not_found")


def test_only_the_owner_and_managers_reach_an_upload(stack, owner):
    path = f"/uploads/{upload(owner, b'x')['id']}"
    for other in (stack.member(owner.tenant), stack.member(stack.tenant(), "manager")):
        for response in (other.get(path), other.get(f"{path}/preview"), other.delete(path)):
            assert refusal(response) == (404, "not_found")
        assert other.ok("GET", "/uploads")["items"] == []
    assert refusal(send(other, b"x", tenant=owner.tenant)) == (404, "not_found")
    browser, page = signed_in(stack, other), f"/tenants/{owner.tenant}/uploads?name=a"
    for method, address in [("GET", path), ("POST", f"{path}/delete"), ("GET", page), ("PUT", page)]:
        assert browser.request(method, address).status_code == 404
    stack.member(owner.tenant, "manager").ok("DELETE", path)


def test_a_key_repeats_the_reply_only_for_the_same_bytes(owner):
    key, data = {"Idempotency-Key": "one"}, zip_of({"top/a": b"1"})
    first = upload(owner, data, unpack=True, headers=key)
    assert upload(owner, data, unpack=True, headers=key) == first
    other = send(owner, zip_of({"top/a": b"2"}), unpack=True, headers=key)
    assert refusal(other) == (422, "idempotency_key_reused")
    assert len(owner.ok("GET", "/uploads")["items"]) == 1


def test_a_token_revoked_during_an_upload_stores_nothing(stack, owner):
    def body():
        # More than the sockets hold, so that the view has begun to read.
        yield from (bytes(MIB) for _ in range(32))
        stack.operator.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{owner.token_id}")
        yield b"end"

    before = stored(stack)
    assert send(owner, body()).status_code == 401
    assert stored(stack) <= before


def test_previews_are_decoded_bounded_and_inert(owner):
    text = "Größe;€\n"
    cases = {
        "utf-16-le": codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
        "utf-16-be": codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        "utf-8": text.encode("utf-8-sig"),
        "cp1252": text.encode("cp1252"),
    }
    others = {
        "russian": "Итог".encode("cp1251"),
        "stray": "éé".encode() + b"\xff",
        "hostile": "\x1b]0;title\x07\u202e".encode(),
        "long": b"x" + "é".encode() * 200_000,
        "image": b"\x89PNG\0\0",
    }
    made = upload(owner, zip_of(cases | others), unpack=True)
    for encoding in cases:
        shown = preview(owner, made, path=encoding)
        assert (shown["text"], shown["encoding"], shown["truncated"]) == (text, encoding, False)
    assert preview(owner, made, path="russian")["text"] == "Итог"
    assert preview(owner, made, path="russian", encoding="windows-1252")["text"] == "Èòîã"
    assert preview(owner, made, path="stray", encoding="utf-8")["text"] == "éé\ufffd"
    assert preview(owner, made, path="hostile")["text"] == r"\x1b]0;title\x07\u202e"
    long = preview(owner, made, path="long")
    assert (long["text"], long["truncated"]) == ("x" + "é" * (128 * 1024 - 1), True)
    assert preview(owner, made, path="image")["encoding"] is None


def test_ten_thousand_files(owner):
    made = upload(
        owner, zip_of({f"d{n % 100}/{n}.txt": b"%d" % (n % 500) for n in range(10_000)}), unpack=True
    )
    assert made["file_count"] == len(made["files"]) == 10_000
    assert preview(owner, made, path="d99/9999.txt")["text"] == "499"


def test_web_memory_stays_flat_for_a_large_archive(stack, owner):
    piece, count, web = os.urandom(MIB), 128, stack.pid("web")

    def body():
        yield tar_entry("big", size=count * MIB).tobuf()
        yield from (piece for _ in range(count))
        yield bytes(1024)

    upload(owner, tar_of({"warm": piece}), unpack=True)
    before = resident_mb(web, "VmHWM")
    assert upload(owner, body(), unpack=True)["size"] == count * MIB
    assert resident_mb(web, "VmHWM") - before < 40
