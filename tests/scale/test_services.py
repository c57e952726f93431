"""What is new on PostgreSQL and Redis, with the node reached by TLS."""

import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx
import psycopg
import pytest
from cryptography.fernet import Fernet
from redis import Redis
from websockets.exceptions import ConnectionClosed

from runtimes.protocol import wire
from runtimes.protocol.node import GetProcessInfo
from tests.capacity.support import usage
from tests.client import Session, eventually, refusal
from tests.egress.conftest import api, holder  # noqa: F401
from tests.egress.support import BEARER, CURL
from tests.scale import services
from tests.scale.gates import gate
from tests.scale.spread import Spread, make_keys


@pytest.fixture(scope="module")
def second_web(installation):
    with installation.another("web", DATABASE_CONNECTIONS=2) as web:
        yield web


def test_creates_through_two_web_processes_never_pass_the_hosts_capacity(stack, second_web):
    """Of several tenants, so that no one tenant's row can be what they wait for."""
    owners = [stack.member(stack.tenant()) for _ in range(3)]
    clients = [*owners, *map(second_web.client, owners)] * 5
    stack.operator.ok("PATCH", "/capacity", max_running=2)
    try:
        with stack.paused("worker"), ThreadPoolExecutor(len(clients)) as threads:
            made = list(threads.map(lambda client: client.ok("POST", "/sessions", wait_seconds=0), clients))
            assert sum(each["state"] != "queued" for each in made) == 2
            assert sum(usage(stack, owner)["running"] for owner in owners) == 2
            for each in made:
                if each["state"] == "queued":
                    stack.operator.ok("DELETE", f"/sessions/{each['id']}")
    finally:
        stack.operator.ok("PATCH", "/capacity", max_running=None)


def test_one_idempotency_key_sent_to_two_web_processes_makes_one_session(owner, second_web):
    def create(client):
        return client.post("/sessions", headers={"Idempotency-Key": "same"}).json()["id"]

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(create, [owner, second_web.client(owner)] * 4))) == 1


def test_an_open_transaction_holds_up_no_other_session_and_hides_no_event(stack, owner, session):
    """All through one web process, in one tenant, and with the later events committed first."""
    other, trail = owner.session(), f"/events?tenant={owner.tenant}&limit=500"
    with gate(stack, f"NEW.session_id = '{session.id}' AND NEW.kind <> 'command_finished'") as closed:
        command = closed.send(partial(session.sh, "echo late"))
        change = closed.send(partial(session.ok, "PATCH", name="renamed"))
        assert other.sh("echo soon") == "soon"
        other.terminal()
        other.suspend()
        other.ok("POST", "/resume")
        reader = closed.begin(partial(stack.operator.ok, "GET", trail))
        eventually(lambda: reader.done() or closed.has_seen("RowExclusiveLock"))
        assert (command.done(), change.done()) == (False, False)
    assert command.result() == "late"
    read, whole = reader.result()["items"], stack.operator.ok("GET", trail)["items"]
    assert read == whole[: len(read)]
    assert "session_resumed" in {event["kind"] for event in read}


def closing_code(viewer):
    with pytest.raises(ConnectionClosed) as closed:
        viewer.read_until(lambda: False)
    return closed.value.rcvd.code


def test_a_revocation_is_announced_and_closes_sockets_on_every_web_process(
    stack, owner, session, second_web, redis
):
    terminal = session.terminal()
    with (
        terminal.viewer() as here,
        terminal.viewer(second_web.client(owner)) as there,
        Redis.from_url(redis.url) as server,
        server.pubsub() as listener,
    ):
        there.socket.send(b"echo $((6 * 7))\r")
        here.read_until(b"42")
        (group,) = eventually(lambda: server.pubsub_channels("*revocations"))
        eventually(lambda: server.pubsub_numsub(group) == [(group, 2)])
        listener.subscribe(group)
        assert listener.get_message(timeout=30)["type"] == "subscribe"
        stack.operator.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{owner.token_id}")
        assert b"revoked" in listener.get_message(timeout=30)["data"]
        assert (closing_code(here), closing_code(there)) == (4403, 4403)


def test_long_polls_hold_no_database_connection(owner, session, second_web):
    """That web process has two connections."""
    remote = Session(second_web.client(owner), session.id)
    command = remote.start("until [ -e go ]; do sleep 0.1; done")
    with ThreadPoolExecutor(10) as threads:
        polls = [threads.submit(remote.wait, command) for _ in range(10)]
        remote.sh("sleep 1; touch go")
        assert [poll.result()["exit_code"] for poll in polls] == [0] * 10


def test_files_and_uploads_cross_tls_whole(owner, session, second_web):
    remote, content = second_web.client(owner), bytes(range(256)) * 40_000
    assert remote.put(f"{session.path}/files?path=/workspace/big", content=content).is_success
    assert remote.get(f"{session.path}/files?path=/workspace/big").content == content
    upload = owner.post("/uploads?name=big", content=content).json()["id"]
    assert owner.session(inputs=[upload]).sh("cp /input/big /output; wc -c < /input/big") == str(len(content))


def test_a_nul_in_an_address_is_refused_before_postgresql_sees_it(stack):
    assert stack.operator.get("/tenants/a%00b/usage").status_code == 404
    with httpx.Client(base_url=stack.url, trust_env=False, follow_redirects=True) as browser:
        browser.get(stack.cli("login-link", "operator"))
        found = browser.get("/?q=a%00b")
    assert (found.status_code, found.url.path) == (422, "/")


def test_connections_that_the_database_has_dropped_are_not_used(stack, owner):
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
    with stack.paused("worker"), psycopg.connect(stack.database_url, autocommit=True) as database:
        assert database.execute(f"SELECT count(pg_terminate_backend(pid, 9000)) {others}").fetchone()[0]
        assert owner.ok("GET", "/sessions")["items"] == []


def answer_of_node(stack, certificates):
    context = ssl.create_default_context(cafile=stack.keys / "node/ca.crt")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with socket.create_connection(("127.0.0.1", stack.node_port), 30) as connection:
        if certificates not in ("no TLS", "none"):
            context.load_cert_chain(certificates / "tls.crt", certificates / "tls.key")
        if certificates != "no TLS":
            connection = context.wrap_socket(connection, server_hostname="127.0.0.1")
        with connection, suppress(ssl.SSLError, ConnectionError):
            connection.sendall(wire.encode(GetProcessInfo()))
            return connection.recv(1000)
    return b""


def test_the_node_answers_only_the_consoles_certificate(stack, tmp_path):
    assert b"gvisor" in answer_of_node(stack, stack.keys / "console")
    for other in ("no TLS", "none", stack.keys / "node", make_keys(tmp_path, "127.0.0.1") / "console"):
        assert b"gvisor" not in answer_of_node(stack, other)


def test_web_gives_nothing_to_a_node_under_another_name(stack):
    with stack.another("web", NODE_URL=f"tls://node.example.com:{stack.node_port}") as web:
        answer = web.client(stack.operator).post("/sessions?tenant=default")
    assert refusal(answer) == (503, "node_unavailable")
    assert "Hostname mismatch" in answer.json()["detail"]


def test_one_worker_leads_and_another_takes_over(stack, owner, session):
    with stack.another("worker") as second:
        session.sh("echo made > /output/file")
        assert len(session.publish()["artifacts"]) == 1
        assert not second.leads
        with stack.paused("worker"):
            eventually(lambda: second.leads)
            session.ok("PATCH", idle_seconds=1)
            session.until(state="suspended", reason="idle")
    session.ok("POST", "/resume")
    session.until(state="suspended", reason="idle")


@pytest.mark.soak
def test_sessions_and_revocations_go_on_while_redis_is_away(postgres):
    with services.Redis() as redis, Spread(postgres, redis, LEASE_SECONDS=4) as stack:
        owner = stack.member(stack.tenant())
        session, idle = owner.session(), owner.session()
        session.sh("echo made > /output/file")
        with session.terminal().viewer() as viewer:
            redis.stop()
            waiting = session.ok("POST", "/publications", wait_seconds=0)
            idle.ok("PATCH", idle_seconds=6)
            idle.until(state="suspended", reason="idle")
            viewer.socket.send(b"echo $((6 * 7))\r")
            viewer.read_until(b"42")
            stack.operator.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{owner.token_id}")
            assert closing_code(viewer) == 4403
        redis.start()
        assert stack.operator.ok("GET", f"/publications/{waiting['id']}?wait_seconds=100")["state"] == "done"


@pytest.mark.soak
def test_a_restart_of_postgresql_loses_nothing():
    with services.Postgres() as postgres, services.Redis() as redis, Spread(postgres, redis) as stack:
        session = stack.operator.session()
        session.sh("x=kept", shell="main")
        postgres.stop()
        postgres.start()
        eventually(lambda: session.request("GET").is_success, 60)
        session.ok("PATCH", idle_seconds=1)
        session.until(60, state="suspended", reason="idle")
        assert session.sh("echo $x", shell="main") == "kept"


def test_a_key_is_rotated_by_adding_it_to_every_copy(stack, api, holder):  # noqa: F811
    path, new = stack.keys / "console/credentials.key", Fernet.generate_key() + b"\n"
    with pytest.raises(subprocess.CalledProcessError) as refused:
        stack.cli("rotate-key")
    assert "--reseal" in refused.value.stderr
    path.write_bytes(new + path.read_bytes())
    stack.cli("rotate-key", "--reseal")
    path.write_bytes(new)
    holder.suspend()
    holder.sh(f"{CURL} {api.url}")
    assert api.authorizations() == [BEARER]
