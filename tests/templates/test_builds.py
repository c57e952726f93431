import pytest

from tests.client import Session, eventually, refusal
from tests.egress.support import BEARER, CURL, add_credential
from tests.servers import Server
from tests.templates.support import SERVER, UNTIL_READY, build, built, listed, live_sessions, steps_of

WAIT_FOR_GO = "until [ -e /tmp/go ]; do sleep 0.05; done"


def build_session(client):
    return Session(client, eventually(lambda: live_sessions(client))[0]["id"])


def log_reaches(client, line):
    def lines():
        found = client.ok("GET", "/templates/web/log")["lines"]
        return line in found and found

    return eventually(lines, 100)


def test_a_session_starts_with_the_files_and_the_running_server(owner):
    upload = owner.post("/uploads?name=index.html", content=b"hello").json()["id"]
    template = built(
        owner,
        "cp /input/index.html .; setsid sleep 601 &",
        {"command": "echo $MODE > /etc/mode", "user": "root"},
        SERVER,
        UNTIL_READY,
        inputs=[upload],
        env={"MODE": "test"},
        limits={"memory_mb": 700},
    )
    assert (template["memory"], template["shared"], template["notice"]) == (True, False, None)
    assert "Serving HTTP" in template["steps"][2]["stdout"]
    eventually(lambda: not live_sessions(owner))
    assert owner.ok("GET", "/jobs")["items"] == owner.ok("GET", "/artifacts")["items"] == []

    session = owner.session(template="web")
    owner.ok("DELETE", "/templates/web")
    assert refusal(owner.post("/sessions", json={"template": "web"})) == (422, "invalid")
    assert (
        session.sh("curl -s localhost:8000; echo; cat /etc/mode; echo $MODE; ! pgrep sleep")
        == "hello\ntest\ntest"
    )
    # The server is no command of its own, which would keep it awake for ever.
    now = session.until(awake_because=[])
    assert (now["template"], now["limits"]["memory_mb"], now["egress"]) == ("web", 700, None)


def test_a_colleague_never_gets_the_makers_credentials(stack, owner, manager, colleague):
    with Server() as api:
        stack.allow(owner.tenant, api)
        add_credential(owner, api)
        relay = f"while sleep 0.05; do [ -e ask ] && {CURL} {api.url} > answer && rm ask; done"
        call = "touch ask; while [ -e ask ]; do sleep 0.05; done; cat answer"
        built(owner, {"command": relay, "background": True}, call, credentials=["key"])
        manager.ok("PATCH", "/templates/web", shared=True)
        assert (
            colleague.post("/sessions", json={"template": "web", "credentials": ["key"]}).status_code == 422
        )
        without = colleague.session(template="web")
        assert without.sh(f"{call}; echo $API_KEY") == "ok"
        add_credential(colleague, api, secret="the-colleagues-secret")
        for client, granted in ((colleague, ["key"]), (owner, []), (owner, ["key"])):
            client.session(template="web", credentials=granted).sh(call)
        placeholder = api.authorizations()[1]
        assert placeholder.startswith("Bearer stockade_")
        assert api.authorizations() == [
            BEARER,
            placeholder,
            "Bearer the-colleagues-secret",
            placeholder,
            BEARER,
        ]
    assert colleague.ok("GET", "/templates/web")["steps"] == []
    assert refusal(colleague.get("/templates/web/log")) == (403, "owner_required")


def test_the_log_is_followed_bounded_and_inert_and_outlives_the_session(stack):
    owner = stack.member(stack.tenant("reviewed"))
    first = {"name": "Set up", "command": rf"printf 'one\n\033]0;title\007\n'; echo odd >&2; {WAIT_FOR_GO}"}
    assert build(owner, first, "seq 200000; exit 3", "echo never", wait_seconds=0)["state"] == "building"
    assert refusal(owner.post("/sessions", json={"template": "web"})) == (409, "template_not_ready")
    again = owner.post("/templates", json={"name": "web", "steps": steps_of("true")})
    assert refusal(again) == (409, "template_building")
    early = log_reaches(owner, r"\x1b]0;title\x07")
    assert early[:2] == ["Step 1: Set up", "one"]

    build_session(owner).request("POST", "/commands", json={"command": "touch /tmp/go"})
    followed, page = early, {"state": "building"}
    while page["state"] == "building":
        page = owner.ok("GET", f"/templates/web/log?offset={len(followed)}&wait_seconds=60")
        followed += page["lines"]
    assert (page["state"], page["reason_detail"]) == ("failed", "Step 2 exited with 3.")
    eventually(lambda: not live_sessions(owner))
    assert owner.ok("GET", "/templates/web/log")["lines"] == followed
    assert (followed[3], followed[-1]) == ("odd", "200000")
    assert len("\n".join(followed)) < 130 * 1024
    assert [step["state"] for step in owner.ok("GET", "/templates/web")["steps"]] == [
        "exited",
        "exited",
        "skipped",
    ]


def test_the_old_one_serves_while_a_replacement_builds_or_fails(owner):
    old = built(owner, "echo old > version")
    slow = build(owner, "echo working; sleep 600", wait_seconds=0)
    assert (slow["replaces"], owner.ok("GET", "/templates/web")["id"]) == (old["id"], slow["id"])
    log_reaches(owner, "working")
    job = owner.ok("POST", "/jobs", template="web", steps=steps_of("cat version"), wait_seconds=100)
    assert job["steps"][0]["stdout"] == "old\n"
    owner.ok("DELETE", f"/templates/{slow['id']}")
    eventually(lambda: not live_sessions(owner))

    failed = build(owner, {"command": "echo no port >&2; exit 7", "background": True}, UNTIL_READY)
    assert (failed["reason"], failed["reason_detail"]) == ("step_failed", "Step 1 exited with 7.")
    assert owner.ok("GET", "/templates/web/log")["lines"][-2:] == ["Output of step 1:", "no port"]
    assert listed(owner) == [(owner.username, "web", "failed"), (owner.username, "web", "ready")]

    new = built(owner, "echo new >> version", template="web", memory=False)
    assert (new["memory"], new["notice"]) == (False, "It was taken without memory.")
    assert listed(owner) == [(owner.username, "web", "ready")]
    assert owner.session(template="web").sh("cat version") == "old\nnew"


def test_a_bad_request_names_its_field_and_leaves_nothing(owner):
    unknown = "00000000-0000-4000-8000-000000000000"
    for field, changes in [
        ("name", {"name": "Not a name"}),
        ("name", {"name": unknown}),
        ("steps", {"steps": steps_of(*["true"] * 101)}),
        ("steps", {"checkpoint": unknown}),
        ("env", {"steps": None, "checkpoint": unknown, "env": {}}),
        ("replaces", {"replaces": unknown}),
        ("template", {"template": "missing"}),
        ("credentials", {"credentials": ["missing"]}),
        ("steps.1.background", {"steps": steps_of("true", SERVER), "memory": False}),
    ]:
        response = owner.post("/templates", json={"name": "web", "steps": steps_of("true")} | changes)
        assert (response.status_code, response.json()["field"]) == (422, field), changes
    assert listed(owner) == owner.ok("GET", "/sessions")["items"] == []


def test_a_build_fails_if_a_restart_has_ended_its_server(stack, owner):
    build(
        owner, {"command": "sleep 600 &", "background": True}, f"echo waiting; {WAIT_FOR_GO}", wait_seconds=0
    )
    log_reaches(owner, "waiting")
    session = build_session(owner)
    with stack.paused("worker"):
        session.sh("touch /tmp/go")
        eventually(lambda: {each["state"] for each in session.ok("GET", "/commands")["items"]} == {"exited"})
        session.suspend(memory=False)
        session.ok("POST", "/resume")
    assert owner.ok("GET", "/templates/web?wait_seconds=100")["reason"] == "memory_lost"
    session.until(state="ended")
    eventually(lambda: stack.operator.ok("GET", f"/tenants/{owner.tenant}")["usage"]["checkpoint_bytes"] == 0)


@pytest.mark.soak
def test_once_its_build_is_revoked_it_says_that_it_gives_files_only(new_stack):
    with new_stack() as stack:
        owner = stack.member(stack.tenant())
        built(owner, "echo kept > file", SERVER, UNTIL_READY)
        digest = owner.session().get()["runtime_build"]
        stack.operator.ok("PATCH", f"/runtime-builds/{digest}", revoked=True)
        template = owner.ok("GET", "/templates/web")
        assert (template["memory"], template["notice"]) == (
            False,
            "The operator has revoked its runtime build.",
        )
        assert refusal(owner.post("/sessions", json={"template": "web"})) == (403, "runtime_revoked")
        stack.operator.ok("PATCH", f"/runtime-builds/{digest}", revoked=False)
        assert owner.session(template="web").sh("curl -s localhost:8000/file") == "kept"


def test_once_its_class_is_tightened_it_gives_files_only_and_says_so(stack):
    name = stack.runtime_class()
    owner = stack.member(stack.tenant(runtime_classes=[name]))
    built(owner, "echo kept > file", {"command": "sleep 600", "background": True})
    eventually(lambda: not live_sessions(owner))
    stack.operator.ok("PATCH", f"/runtime-classes/{name}", allow_root=False)
    template = owner.ok("GET", "/templates/web")
    assert (template["memory"], template["notice"]) == (False, "The operator has changed its runtime class.")
    first = owner.session(template="web").run("cat file; pgrep sleep")
    assert (first["stdout"], [notice["kind"] for notice in first["notices"]]) == ("kept\n", ["memory_lost"])


@pytest.mark.soak
@pytest.mark.parametrize("victim", ["web", "worker", "node"])
def test_a_build_survives_a_killed_process(new_stack, victim):
    with new_stack() as stack:
        owner = stack.member(stack.tenant())
        build(owner, SERVER, f"echo once >> runs; echo waiting; {WAIT_FOR_GO}", UNTIL_READY, wait_seconds=0)
        log_reaches(owner, "waiting")
        stack.kill(victim)
        build_session(owner).request("POST", "/commands", json={"command": "touch /tmp/go"})
        stack.kill(victim)
        eventually(lambda: owner.ok("GET", "/templates/web")["state"] != "building", 100)
        assert owner.ok("GET", "/templates/web")["reason_detail"] is None
        eventually(lambda: not live_sessions(owner))
        assert owner.session(template="web").sh("curl -s localhost:8000/runs") == "once"
