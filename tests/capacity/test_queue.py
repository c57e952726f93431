from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.capacity.support import held, queued, set_quota, usage
from tests.client import Session, eventually, refusal


def test_fifty_parallel_creates_never_pass_max_running(stack):
    owner = stack.member(stack.tenant(quota={"max_running": 3}))
    # The worker would preempt the first three, once they are idle.
    with stack.paused("worker"), ThreadPoolExecutor(50) as threads:
        made = list(threads.map(lambda _: owner.ok("POST", "/sessions", wait_seconds=0), range(50)))
        assert sum(each["state"] != "queued" for each in made) == 3
        assert usage(stack, owner).items() >= {"running": 3, "queued": 47, "sessions": 50, "cpus": 3}.items()
        waiting = owner.ok("GET", "/sessions?state=queued")["items"]
        assert sorted(each["queue_position"] for each in waiting) == list(range(1, 48))
        list(threads.map(lambda each: owner.ok("DELETE", f"/sessions/{each['id']}"), waiting))
    for each in made:
        owner.ok("GET", f"/sessions/{each['id']}?wait_seconds=100")
    holding, most = set(), 0
    for event in stack.operator.ok("GET", f"/events?tenant={owner.tenant}&limit=500")["items"]:
        if event["kind"] == "session_started":
            holding.add(event["session"])
        elif event["kind"] in ("session_suspended", "session_ended"):
            holding.discard(event["session"])
        most = max(most, len(holding))
    assert most == 3


def test_a_queued_session_says_why_and_gets_a_freed_slot_at_once(stack):
    owner = stack.member(stack.tenant(quota={"max_running": 1, "max_queued": 2}))
    first = held(owner)
    first.sh("x=42", shell="main")
    build, person = queued(owner, priority="batch"), queued(owner)
    shown = person.get()
    assert (shown["queue_position"], shown["reason"], shown["waiting_for"]) == (1, "tenant_quota", "running")
    assert build.get()["queue_position"] == 2
    full = owner.post("/sessions")
    assert refusal(full) == (429, "queue_full")
    assert int(full.headers["Retry-After"]) > 0
    refused = person.request("POST", "/commands", json={"command": "true", "wait_seconds": 0})
    assert refusal(refused) == (503, "session_queued")

    # The beat has no part in this.
    with stack.paused("worker"):
        first.suspend()
        person.until(state="running")
    assert person.sh("echo here") == "here"
    person.ok("PUT", "/hold", seconds=600)

    # A wake goes through the same door, and leaving the queue loses nothing.
    assert first.ok("POST", "/resume", wait_seconds=0)["state"] == "queued"
    assert first.suspend()["kept"] == "snapshot"
    build.ok("DELETE")
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(first.sh, "echo $x", shell="main")
        first.until(state="queued")
        set_quota(stack, owner, max_running=2)
        assert answer.result() == "42"


@pytest.mark.parametrize("count", [40, pytest.param(500, marks=[pytest.mark.soak, pytest.mark.timeout(900)])])
def test_an_interactive_session_passes_another_tenants_batch_jobs(stack, capacity, count):
    builder, visitor = (stack.member(stack.tenant()) for _ in range(2))
    capacity(max_running=1)
    blocker = held(builder, priority="batch")
    with ThreadPoolExecutor(4) as threads:
        body = {"steps": [{"command": "true"}], "wait_seconds": 0}
        jobs = list(threads.map(lambda _: builder.ok("POST", "/jobs", **body), range(count)))
    assert max(job["queue_position"] for job in jobs) == count
    person = queued(visitor)
    assert person.get().items() >= {"queue_position": 1, "reason": "host_capacity"}.items()
    blocker.ok("DELETE")
    person.ok("PUT", "/hold", seconds=600)
    assert usage(stack, builder).items() >= {"running": 0, "queued": count}.items()
    # What can never run now leaves the queue, and fails its job with the cause.
    set_quota(stack, builder, max_running=0)
    assert builder.ok("GET", f"/jobs/{jobs[0]['id']}?wait_seconds=60")["reason"] == "never_fits"
    eventually(lambda: usage(stack, builder)["sessions"] == 0, 600)


def test_a_queued_job_runs_with_its_inputs_and_all_of_its_time(stack):
    owner = stack.member(stack.tenant(quota={"max_running": 1}))
    blocker = held(owner)
    upload = owner.post("/uploads?name=a.txt", content=b"kept").json()["id"]
    job = owner.ok(
        "POST", "/jobs", steps=[{"command": "cat /input/a.txt"}], inputs=[upload], wait_seconds=0.5
    )
    assert (job["state"], job["queue_position"], job["reason"]) == ("queued", 1, "tenant_quota")
    assert refusal(owner.delete(f"/uploads/{upload}")) == (409, "upload_in_use")
    blocker.ok("DELETE")
    done = owner.ok("GET", f"/jobs/{job['id']}?wait_seconds=100")
    assert (done["state"], done["steps"][0]["stdout"]) == ("succeeded", "kept")
    assert done["deadline"] > job["deadline"]


def test_an_idle_session_is_suspended_early_for_one_that_waits(stack, capacity):
    sleeper, visitor = (stack.member(stack.tenant()) for _ in range(2))
    # Two sessions of 1024 MB fit only if the runtime's overhead is forgotten.
    capacity(memory_mb=2600)
    idle = sleeper.session(idle_seconds=3600)
    idle.sh("x=7", shell="main")
    made = visitor.ok("POST", "/sessions", wait_seconds=100)
    assert made["state"] == "running"
    assert Session(visitor, made["id"]).events("session_queued")[0]["detail"]["reason"] == "host_capacity"
    assert idle.get().items() >= {"state": "suspended", "reason": "made_way", "kept": "snapshot"}.items()


def test_a_session_is_authorised_again_when_its_turn_comes(stack):
    tenant = stack.tenant(quota={"max_running": 1})
    stays, leaves = stack.member(tenant), stack.member(tenant)
    blocker, waiting = held(stays), queued(leaves)
    with stack.paused("worker"):
        stack.operator.ok("PATCH", f"/users/{leaves.username}", active=False)
        blocker.ok("DELETE")
        shown = stack.operator.ok("GET", waiting.path)
    assert (shown["state"], shown["reason"], shown["generation"]) == ("suspended", "revoked", 0)
    stack.operator.ok("PATCH", f"/users/{leaves.username}", active=True)
    assert waiting.sh("echo first run") == "first run"
