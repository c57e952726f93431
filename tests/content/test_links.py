import stat

from tests.client import refusal
from tests.content.support import link, send, tar_entry, tar_of, upload, zip_entry, zip_of


def test_links_within_an_archive_reach_the_sandbox(owner):
    files = {link("docs/latest", "v2"): b"", tar_entry("docs/v2", type=b"5"): b"", "README": b"read me"}
    tarred = upload(owner, tar_of(files | {link("docs/index", "latest/../../README"): b""}), unpack=True)
    assert {file["path"]: file["target"] for file in tarred["files"]} == {
        "README": None,
        "docs/index": "latest/../../README",
        "docs/latest": "v2",
    }
    files = {"app/lib/run": b"ran", zip_entry("app/bin/run", stat.S_IFLNK | 0o777): b"../lib/run"}
    session = owner.session(inputs=[tarred["id"], upload(owner, zip_of(files), unpack=True)["id"]])
    script = "cd /input; test -d docs/latest; readlink docs/latest; cat docs/index bin/run"
    assert session.sh(f"set -e; {script}") == "v2\nread meran"
    session.suspend()
    assert session.sh("cp -r /input copy; readlink copy/bin/run; cat copy/bin/run") == "../lib/run\nran"


def test_a_link_may_not_leave_once_the_top_folder_is_stripped(owner):
    archive = tar_of({"app/a": b"", link("app/b", "../app/a"): b""})
    refused = send(owner, archive, unpack=True)
    assert refusal(refused) == (422, "bad_archive")
    assert "keep_top_folder" in refused.json()["detail"]
    assert upload(owner, archive, unpack=True, keep_top_folder=True)["file_count"] == 2


def test_a_link_may_not_leave_or_be_written_through_with_another_upload(owner):
    def alone(files):
        return upload(owner, tar_of(files), unpack=True, keep_top_folder=True)["id"]

    here = alone({link("here", "."): b""})
    for other in ({link("x", "here/.."): b""}, {"here/file": b""}):
        assert owner.post("/sessions", json={"inputs": [here, alone(other)]}).json()["field"] == "inputs"
