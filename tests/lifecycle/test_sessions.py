from tests.client import Session, refusal


def names(client, query):
    return [session["name"] for session in client.ok("GET", f"/sessions?{query}")["items"]]


def test_a_session_needs_no_fields(owner):
    response = owner.post("/sessions")
    made = response.json()
    assert response.status_code == 201
    expected = {"state": "running", "generation": 1, "owner": owner.username, "tenant": owner.tenant}
    assert made.items() >= (expected | {"unenforced": [], "expires_at": None, "last_resume": None}).items()
    assert made["image_digest"] == owner.ok("GET", "/images")["items"][0]["digest"]
    assert made["runtime_class"] == owner.ok("GET", "/runtime-classes")["items"][0]["name"] == "gvisor"


def test_bad_fields_are_named_and_nothing_is_made(owner):
    for body, field in [
        ({"image": "missing"}, "image"),
        ({"runtime_class": "none"}, "runtime_class"),
        ({"limits": {"memory_mb": 1}}, "limits.memory_mb"),
        ({"limits": {"cpus": 1000}}, "limits.cpus"),
        ({"limits": {"memory": 512}}, "limits.memory"),
        ({"idle_seconds": 0}, "idle_seconds"),
        ({"idle_seconds": 10**30}, "idle_seconds"),
        ({"expires_at": "2001-01-01T00:00:00Z"}, "expires_at"),
        ({"expires_at": "2999-01-01T00:00:00"}, "expires_at"),
        ({"name": "a\x1b[2J"}, "name"),
        ({"labels": {"a=b": "c"}}, "labels"),
        ({"env": {"BIG": "x" * 70_000}}, "env"),
    ]:
        response = owner.post("/sessions", json=body)
        assert (response.status_code, response.json()["field"]) == (422, field), body
    assert names(owner, "") == []


def test_lists_filter_and_page(owner):
    owner.session(name="a", labels={"team": "x", "n": "1"})
    second = owner.session(name="b", labels={"team": "y", "ok": "true"})
    second.suspend()
    assert names(owner, "") == ["b", "a"]
    assert (
        names(owner, "state=suspended")
        == names(owner, "label=team=y")
        == names(owner, "label=ok=true")
        == ["b"]
    )
    assert names(owner, "label=team&label=n=1") == names(owner, "name=a") == ["a"]
    assert refusal(owner.get("/sessions?state=asleep")) == (422, "invalid")
    cursor = owner.ok("GET", "/sessions?limit=1")["next"]
    assert names(owner, f"cursor={cursor}") == ["a"]
    changed = second.ok("PATCH", name="c", labels={})
    assert (changed["name"], changed["labels"], changed["state"]) == ("c", {}, "suspended")


def test_creating_is_safe_to_repeat_and_need_not_be_waited_for(owner):
    first = owner.post("/sessions", json={"wait_seconds": 0}, headers={"Idempotency-Key": "k"}).json()
    assert first["state"] == "starting"
    assert Session(owner, first["id"]).sh("echo up") == "up"
    again = owner.post("/sessions", headers={"Idempotency-Key": "k"})
    assert (again.status_code, again.json()["id"]) == (201, first["id"])


def test_delete_works_from_every_state_and_erases_the_files(stack, owner):
    starting = Session(owner, owner.ok("POST", "/sessions", wait_seconds=0)["id"])
    assert starting.ok("DELETE")["state"] == "ended"
    running, suspending, suspended, resuming = (owner.session() for _ in range(4))
    running.terminal()
    for session in (suspended, resuming):
        session.suspend()
    for session, step in (
        (running, None),
        (suspended, None),
        (suspending, "/suspend"),
        (resuming, "/resume"),
    ):
        if step:
            session.ok("POST", step, wait_seconds=0)
        assert session.ok("DELETE")["state"] == session.ok("DELETE")["state"] == "ended"
    for session in (starting, running, suspending, suspended, resuming):
        assert stack.host_traces(session.id) == []
        left = [path.name for path in stack.layout.node.glob(f"*/{stack.node_folder(session.id).name}/**/*")]
        assert left == ["record.json"]
        assert [event["kind"] for event in session.events()].count("session_ended") == 1
        assert refusal(session.request("POST", "/commands", json={"command": "true"})) == (
            409,
            "session_ended",
        )
