"""The rules that a transaction checks before it writes, raced from two web processes on PostgreSQL."""

import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest

from sessions.webhooks.kinds import KINDS
from tests.capacity.support import set_quota, usage
from tests.client import Session, eventually, refusal
from tests.scale import services
from tests.scale.gates import GATE, gate, race
from tests.scale.spread import Spread
from tests.servers import Server

pytestmark = pytest.mark.soak

CREDENTIAL = {"name": "key", "env": "KEY", "hosts": ["api.example.com"], "secret": "not-a-real-secret"}


@pytest.fixture(scope="module")
def second_web(installation):
    with installation.another("web") as web:
        yield web
        assert "Traceback" not in web.log, web.log


@pytest.fixture
def there(second_web):
    """Gives the same caller, on the other web process."""
    return second_web.client


def post(client, path, /, headers=None, **body):
    return partial(client.post, path, json=body, headers=headers)


def statuses(responses):
    return [response.status_code for response in responses]


def one_value(stack, query, *parameters):
    with psycopg.connect(stack.database_url) as database:
        return database.execute(query, parameters).fetchone()[0]


def in_python(stack, program):
    """For a rule that only pages reach. Gives the code of its refusal, or nothing."""
    whole = f"""
import os, django
os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"
django.setup()
from sessions.core import bearer, vault
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Refusal
from sessions.models import *
from sessions.people import invitations, offboarding, second_factor, signin, users
try:
    {program}
except Refusal as refusal:
    print(refusal.code)
"""
    command = [sys.executable, "-c", whole]
    return (
        subprocess.run(command, cwd=stack.code, env=stack.env, stdout=subprocess.PIPE, check=True)
        .stdout.decode()
        .strip()
    )


def test_two_creates_do_not_pass_a_tenants_quota(stack, owner, there):
    set_quota(stack, owner, max_sessions=1)
    first, second = race(
        stack, post(owner, "/sessions"), post(there(owner), "/sessions"), at="session_created"
    )
    assert (first.status_code, refusal(second)) == (201, (429, "session_quota"))


def test_a_create_and_a_wake_do_not_pass_the_quota_of_queued_sessions(stack, owner, session, there):
    set_quota(stack, owner, max_running=1, max_queued=1)
    session.suspend()
    owner.session()
    wake = post(there(owner), f"{session.path}/resume", wait_seconds=0)
    first, second = race(stack, post(owner, "/sessions", wait_seconds=0), wake, at="session_queued")
    assert (first.json()["state"], refusal(second)) == ("queued", (429, "queue_full"))


def test_a_wake_and_a_create_do_not_pass_a_tenants_quota(stack, owner, session, there):
    session.suspend()
    set_quota(stack, owner, max_running=1)
    create = post(there(owner), "/sessions", wait_seconds=0)
    woken, made = race(stack, post(owner, f"{session.path}/resume"), create, at="session_resuming")
    assert (woken.json()["state"], made.json()["state"]) == ("running", "queued")


def test_two_uploads_do_not_pass_the_storage_quota(stack, owner, there):
    set_quota(stack, owner, storage_mb=3)
    one, other = (
        partial(client.post, "/uploads?name=big", content=bytes(2**21)) for client in (owner, there(owner))
    )
    after = "UPDATE OF size ON sandboxes_transfer"
    with gate(stack, "TRUE", after) as closed:
        first, second = closed.send(one), closed.send(other)
        assert one_value(stack, "SELECT count(*) FROM pg_locks WHERE objid = %s AND NOT granted", GATE) == 1
    assert (first.result().status_code, refusal(second.result())) == (201, (429, "storage_quota"))


def test_a_tenant_keeps_one_of_two_managers_who_step_down_together(stack, there):
    one, other = stack.member(tenant := stack.tenant(), "manager"), there(stack.member(tenant, "manager"))
    steps = (
        partial(each.patch, f"/tenants/{tenant}/members/{each.username}", json={"role": "member"})
        for each in (one, other)
    )
    first, second = race(stack, *steps, at="role_changed")
    assert (first.status_code, refusal(second)) == (200, (409, "last_manager"))


def test_one_key_makes_one_invitation(stack, there):
    manager = stack.member(tenant := stack.tenant(), "manager")
    calls = (
        post(each, f"/tenants/{tenant}/invitations", {"Idempotency-Key": "same"})
        for each in (manager, there(manager))
    )
    first, second = race(stack, *calls, at="invitation_created")
    assert (second.json()["id"], second.json()["url"]) == (first.json()["id"], None)


def test_two_people_do_not_get_names_that_differ_only_in_case(stack, there):
    first, second = race(
        stack,
        post(stack.operator, f"/tenants/{stack.tenant()}/members", username="Robin"),
        post(there(stack.operator), f"/tenants/{stack.tenant()}/members", username="robin"),
        at="member_added",
    )
    assert first.json()["username"] == second.json()["username"] == "Robin"


def test_a_removed_member_keeps_no_share_or_token_that_was_given_meanwhile(stack, owner, session, there):
    for kind in ("share_granted", "token_issued"):
        name = stack.member(owner.tenant).username
        give = {
            "share_granted": partial(owner.put, f"{session.path}/shares/{name}", json={"access": "watch"}),
            "token_issued": post(stack.operator, f"/tenants/{owner.tenant}/tokens", username=name),
        }[kind]
        remove = partial(there(stack.operator).delete, f"/tenants/{owner.tenant}/members/{name}")
        assert all(response.is_success for response in race(stack, give, remove, at=kind))
        assert session.ok("GET", "/shares")["items"] == []
        assert len(stack.operator.ok("GET", f"/tenants/{owner.tenant}/tokens")["items"]) == 1


def test_a_recovery_code_is_spent_once(stack, owner):
    user = f"User.objects.get(username={owner.username!r})"
    hashes = "[bearer.digest('code')]"
    in_python(stack, f"SecondFactor.objects.create(user={user}, last_step=0, recovery_hashes={hashes})")
    spend = partial(in_python, stack, f"second_factor.confirm_code({user}, 'code')")
    first, second = race(stack, spend, spend, at="recovery_code_used")
    assert (first, bool(second)) == ("", True)


def test_an_invitation_and_a_sign_in_link_work_once(stack, owner):
    tenant = stack.tenant()
    secret = stack.operator.ok("POST", f"/tenants/{tenant}/invitations", role="member")["url"].split("/")[-1]
    accepts = (
        partial(
            in_python, stack, f"invitations.accept({secret!r}, actor=Actor(users.person_named({name!r})))"
        )
        for name in (owner.username, "operator")
    )
    assert race(stack, *accepts, at="invitation_accepted") == ("", "invitation_gone")
    link = stack.cli("login-link", "operator").split("/")[-1]
    sign_in = partial(in_python, stack, f"signin.sign_in_with_link({link!r}, address='')")
    assert race(stack, sign_in, sign_in, at="signed_in") == ("", "link_gone")


def test_two_guesses_do_not_share_the_last_try(stack):
    guess = partial(in_python, stack, "signin.attempt({'guess': 1}).__enter__()")
    outcomes = race(stack, guess, guess, at="TRUE", after="INSERT ON sandboxes_passwordattempt")
    assert outcomes == ("", "too_many_attempts")


def test_an_artifact_is_decided_once(stack, owner, session, there):
    session.sh("echo made > /output/file")
    (artifact,) = session.publish()["artifacts"]
    reviewer = stack.member(owner.tenant, "reviewer")
    first, second = race(
        stack,
        partial(reviewer.review, "reject", artifact),
        partial(there(reviewer).review, "approve", artifact),
        at="artifact_rejected",
    )
    assert (first.status_code, refusal(second)) == (200, (409, "already_decided"))


def test_a_tenant_is_not_deleted_under_a_new_session(stack, owner, there):
    delete = partial(there(stack.operator).delete, f"/tenants/{owner.tenant}")
    made, deleted = race(stack, post(owner, "/sessions"), delete, at="session_created")
    assert (made.json()["state"], refusal(deleted)) == ("running", (409, "tenant_has_sessions"))


def test_a_session_that_is_made_during_an_offboarding_passes_to_the_heir(stack, owner):
    heir = stack.member(owner.tenant)
    user, heirs = f"users.person_named({owner.username!r})", {owner.tenant: heir.username}
    offboard = partial(in_python, stack, f"offboarding.offboard({user}, actor=SYSTEM, transfer_to={heirs})")
    assert race(stack, post(owner, "/sessions", wait_seconds=0), offboard, at="session_created")[1] == ""
    assert [each["owner"] for each in heir.ok("GET", "/sessions")["items"]] == [heir.username]


def test_a_credential_that_is_revoked_during_a_create_is_withdrawn_from_it(stack, owner, there):
    owner.ok("POST", "/credentials", **CREDENTIAL)
    create, revoke = (
        post(owner, "/sessions", credentials=["key"]),
        partial(there(owner).delete, "/credentials/key"),
    )
    made, revoked = race(stack, create, revoke, at="session_created")
    assert statuses([made, revoked]) == [201, 204]
    assert Session(owner, made.json()["id"]).get()["credentials"] == []


def test_a_checkpoint_is_not_erased_under_a_new_copy(stack, owner, session, there):
    session.sh("echo kept > file")
    checkpoint = session.ok("POST", "/checkpoints")["id"]
    delete = partial(there(owner).delete, f"/checkpoints/{checkpoint}")
    made, _ = race(stack, post(owner, "/sessions", checkpoint=checkpoint), delete, at="session_created")
    assert Session(owner, made.json()["id"]).sh("cat file") == "kept"


def test_content_that_is_uploaded_again_is_not_erased_with_its_first_upload(stack, owner, there):
    upload = partial(owner.post, "/uploads?name=file", content=b"the same")
    delete = partial(there(owner).delete, f"/uploads/{upload().json()['id']}")
    again, _ = race(stack, upload, delete, at="upload_created")
    assert owner.ok("GET", f"/uploads/{again.json()['id']}/preview")["text"] == "the same"
    assert one_value(stack, "SELECT count(*) FROM sandboxes_blob WHERE unused") == 0


def test_a_rotation_reseals_a_credential_that_is_being_made(stack, owner):
    rotate = partial(in_python, stack, "vault.rotate_key(actor=SYSTEM)")
    made, refused = race(stack, post(owner, "/credentials", **CREDENTIAL), rotate, at="credential_created")
    assert (made.status_code, refused) == (201, "")
    assert owner.patch("/credentials/key", json={"methods": ["GET"]}).status_code == 200


def test_a_revocation_that_was_overtaken_is_still_the_latest(stack, there):
    slow, quick = (stack.member(stack.tenant()) for _ in range(2))
    latest = partial(one_value, stack, "SELECT MAX(id) FROM sandboxes_event WHERE revokes")
    with gate(stack, f"NEW.detail->>'token' = '{slow.token_id}'") as closed:
        closed.send(partial(stack.operator.delete, f"/tenants/{slow.tenant}/tokens/{slow.token_id}"))
        there(stack.operator).ok("DELETE", f"/tenants/{quick.tenant}/tokens/{quick.token_id}")
        seen = latest()
    assert latest() > seen
    (event,) = stack.operator.ok("GET", f"/events?tenant={slow.tenant}&kind=token_revoked")["items"]
    assert event["id"] == latest()


def test_a_webhooks_cursor_does_not_pass_an_event_that_has_yet_to_commit(stack, owner, there):
    with Server() as receiver:
        fields = {"url": receiver.url, "private": True, "kinds": [next(iter(KINDS))]}
        webhook = stack.operator.ok("POST", f"/webhooks?tenant={owner.tenant}", **fields)["id"]
        cursor = partial(one_value, stack, "SELECT cursor FROM sandboxes_webhook WHERE id = %s", webhook)
        first = cursor()
        with gate(stack, "NEW.kind = 'token_issued'") as closed:
            closed.send(post(owner, f"/tenants/{owner.tenant}/tokens"))
            there(owner).ok("POST", "/credentials", **CREDENTIAL)
            eventually(lambda: cursor() > first or closed.has_seen("RowExclusiveLock"))
            assert cursor() == first
        eventually(lambda: cursor() > first)
        stack.operator.ok("DELETE", f"/webhooks/{webhook}")


def test_a_long_transaction_that_records_no_event_holds_up_no_reader(stack, owner, postgres):
    with (
        psycopg.connect(stack.database_url) as dump,
        psycopg.connect(postgres.new_database()) as elsewhere,
    ):
        dump.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT FROM sandboxes_event")
        elsewhere.execute("CREATE TABLE sandboxes_event (id int); INSERT INTO sandboxes_event VALUES (1)")
        owner.ok("POST", "/credentials", **CREDENTIAL)
        events = stack.operator.ok("GET", f"/events?tenant={owner.tenant}")["items"]
    assert events[-1]["kind"] == "credential_created"


def test_two_web_processes_share_a_rate_and_each_keeps_its_own_while_redis_is_away(postgres):
    with (
        services.Redis() as redis,
        Spread(postgres, redis) as stack,
        stack.another("web", REQUESTS_PER_MINUTE=2) as one,
        stack.another("web", REQUESTS_PER_MINUTE=2) as other,
    ):

        def ask(*webs):
            """With a new token."""
            member = stack.member("default")
            return [web.client(member).get("/sessions").status_code for web in webs]

        assert ask(one, other, one, other) == [200, 200, 429, 429]
        redis.send_signal(signal.SIGSTOP)
        assert ask(one, one, one, other) == [200, 200, 429, 200]
        assert one.log.count("limits rates alone") == 1
        redis.send_signal(signal.SIGCONT)
        eventually(lambda: ask(one, other, one) == [200, 200, 429])


def test_a_storm_of_changes_neither_deadlocks_nor_overshoots_nor_hides_an_event(stack, there, postgres):
    owners = [stack.member(stack.tenant(quota={"max_running": 2}), "manager") for _ in range(2)]
    made = {owner: [owner.session(limits={"memory_mb": 256}).path] for owner in owners}
    seen, errors = [], []

    def step(chance):
        owner = chance.choice(owners)
        web = chance.choice([lambda client: client, there])
        client, operator, tenant = web(owner), web(stack.operator), f"/tenants/{owner.tenant}"
        path, name, now = chance.choice(made[owner]), f"guest{chance.randrange(3)}", {"wait_seconds": 0}
        small = {"limits": {"memory_mb": 256}, **now}
        method, route, body = chance.choice(
            [
                ("POST", "/sessions", small),
                ("POST", "/sessions", {"credentials": ["key"], **small}),
                ("POST", "/jobs", {"steps": [{"command": "echo made > /output/file"}], **small}),
                ("POST", f"{path}/forks", now),
                ("POST", f"{path}/commands", {"command": "echo $RANDOM > /output/file", **now}),
                ("POST", f"{path}/suspend", now),
                ("POST", f"{path}/resume", now),
                ("POST", f"{path}/publications", now),
                ("POST", f"{path}/checkpoints", {"memory": False}),
                ("PATCH", path, {"credentials": ["key"], "limits": {"cpus": chance.choice([1, 2])}}),
                ("PUT", f"{path}/shares/{name}", {"access": "watch"}),
                ("DELETE", f"{chance.choice(made[owner][1:] or ['/sessions/none'])}?wait_seconds=0", None),
                ("POST", "/credentials", CREDENTIAL),
                ("DELETE", "/credentials/key", None),
                ("POST", f"/uploads?name={name}", name),
                ("POST", "/egress-rules", {"host": f"{name}.example.com"}),
                ("POST", f"{tenant}/members", {"username": name}),
                ("POST", f"{tenant}/tokens", {"username": name}),
                ("DELETE", f"{tenant}/members/{name}", None),
                ("PATCH", f"/users/{name}", {"active": chance.random() < 0.7}),
                ("POST", "/tenants", {"slug": name}),
                ("DELETE", f"/tenants/{name}", None),
            ]
        )
        caller = operator if route.startswith(("/tenants", "/users")) else client
        response = caller.request(method, route, json=body)
        if response.status_code == 500:
            errors.append((method, route))
        if route == "/sessions" and response.is_success:
            made[owner].append(f"/sessions/{response.json()['id']}")
        assert usage(stack, owner)["running"] <= 2

    def follow(cursor):
        """To the last page, which is read again next time."""
        while True:
            page = stack.operator.ok("GET", f"/events?limit=20&cursor={cursor}")
            seen.extend(event["id"] for event in page["items"] if not seen or event["id"] > seen[-1])
            if not page["next"]:
                return cursor
            cursor = page["next"]

    def storm(seed):
        chance = random.Random(seed)
        for _ in range(60):
            step(chance)

    cursor = ""
    with ThreadPoolExecutor(8) as threads:
        storms = [threads.submit(storm, seed) for seed in range(8)]
        while not all(each.done() for each in storms):
            cursor = follow(cursor)
    for each in storms:
        each.result()
    for job in stack.operator.ok("GET", "/jobs?limit=500")["items"]:
        stack.operator.delete(f"/jobs/{job['id']}")
    assert errors == []
    assert "deadlock" not in (postgres.folder / "log").read_text()
    assert seen == one_value(
        stack, "SELECT array_agg(id ORDER BY id) FROM sandboxes_event WHERE id <= %s", seen[-1]
    )
