"""Names that are not UTF-8, beside the names that they could be mistaken for."""

from tests.client import refusal

NAMES = {"a%3F": "mark", "a%5Cxff": "backslash", "a%EF%BF%BD": "replacement", "a%FF": "byte"}


def check_names_are_exact(session):
    session.sh(
        r"""mkdir $'d\xe9'; cd $'d\xe9'; printf mark > 'a?'; printf backslash > 'a\xff'
        printf replacement > $'a\xef\xbf\xbd'; printf byte > $'a\xff'"""
    )
    folder = session.ok("GET", "/entry?path=d%E9")
    assert (folder["path"], folder["encoded_path"]) == (r"/workspace/d\xe9", "/workspace/d%E9")

    def listed(limit):
        paths, page = [], {"next": ""}
        while page["next"] is not None:
            page = session.ok("GET", f"/directory?path=d%E9&limit={limit}&cursor={page['next']}")
            paths += [entry["encoded_path"] for entry in page["items"]]
        return paths

    paths = [f"/workspace/d%E9/{name}" for name in NAMES]
    assert listed(100) == listed(1) == paths
    assert [session.request("GET", f"/files?path={path}").text for path in paths] == list(NAMES.values())

    assert session.request("PUT", f"/files?path={paths[-1]}", content=b"new").is_success
    assert session.ok("GET", f"/files?path={paths[-1]}&as=text")["text"] == "new"
    session.ok("DELETE", f"/files?path={paths[-1]}")
    assert listed(100) == paths[:-1]
    assert refusal(session.request("DELETE", f"/files?path={paths[-1]}")) == (404, "file_not_found")
    assert session.events("file_deleted")[0]["detail"]["encoded_path"] == paths[-1]
    session.ok("PUT", "/directory?path=d%E9/%FE")
    session.ok("DELETE", "/files?path=d%E9&recursive=true")


def test_each_name_reaches_its_own_file(session):
    check_names_are_exact(session)


def test_a_name_may_have_both_a_byte_and_its_escape(session):
    session.sh(r"printf both > $'\\xff\xff'")
    (entry,) = session.ok("GET", "/directory")["items"]
    assert session.request("GET", f"/files?path={entry['encoded_path']}").text == "both"
