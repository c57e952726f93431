"""GET /checkpoints/{id}/changes, on real sandboxes."""

from concurrent.futures import ThreadPoolExecutor

from tests.client import refusal

BEFORE = """echo same > kept; echo aaaa > edited; echo bye > removed; echo same > rewritten; touch -d 2020-01-01 edited
echo settings | sudo tee /etc/ours.conf"""
AFTER = r"""echo bbbb > edited; touch -d 2020-01-01 edited; rm removed; echo same > rewritten; echo scratch > /tmp/file
mkdir new; printf 12345 > new/$'\xff'; ln -s /etc link; echo > ~/notes; echo > /output/report
cat /etc/ours.conf /etc/passwd; sudo touch /etc/group; sudo rm /etc/debian_version; echo | sudo tee -a /root/.profile"""


def changes_since(session, checkpoint):
    found = session.client.ok("GET", f"/checkpoints/{checkpoint['id']}/changes")
    assert (found["more"], found["reason"]) == (False, None)
    return {each["path"]: each for each in found["items"]}


def test_changes_cover_the_whole_lasting_filesystem_awake_or_asleep(session):
    session.sh(BEFORE)
    checkpoint = session.ok("POST", "/checkpoints")
    assert changes_since(session, checkpoint) == {}

    session.sh(AFTER)
    with ThreadPoolExecutor() as pool:
        awake, *others = pool.map(changes_since, [session] * 3, [checkpoint] * 3)
    assert others == [awake, awake]
    assert {path: each["change"] for path, each in awake.items()} == {
        "/etc/debian_version": "removed",
        "/home/user/notes": "added",
        "/output/report": "added",
        "/root/.profile": "changed",
        "/workspace/edited": "changed",
        "/workspace/link": "added",
        "/workspace/new": "added",
        r"/workspace/new/\xff": "added",
        "/workspace/removed": "removed",
    }
    odd = {"encoded_path": "/workspace/new/%FF", "type": "file", "size": 5, "previous_size": None}
    assert awake[r"/workspace/new/\xff"].items() >= odd.items()
    assert awake["/workspace/removed"].items() >= {"size": None, "previous_size": 4}.items()

    asleep = session.suspend()
    assert changes_since(session, checkpoint) == awake
    assert session.get().items() >= {"state": "suspended", "generation": asleep["generation"]}.items()

    session.ok("POST", "/rollback", checkpoint=checkpoint["id"])
    assert changes_since(session, checkpoint) == {}


def test_like_a_listing_it_needs_control_and_is_not_raw(stack):
    tenant = stack.tenant(exports="reviewed")
    session, colleague = stack.member(tenant).session(), stack.member(tenant)
    path = f"/checkpoints/{session.ok('POST', '/checkpoints', memory=False)['id']}/changes"
    session.sh("mkdir many; cd many; seq 1000 | xargs touch")
    assert refusal(colleague.get(path)) == (404, "not_found")
    session.ok("PUT", f"/shares/{colleague.username}", access="watch")
    assert refusal(colleague.get(path)) == (403, "control_required")
    session.ok("PUT", f"/shares/{colleague.username}", access="control")
    found = colleague.ok("GET", path)
    assert (len(found["items"]), found["more"], found["reason"]) == (1000, True, "too_many")
