"""The bound on each tenant's waits, streams and sockets."""

import asyncio
import json
import os
import resource
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from websockets.exceptions import InvalidStatus

import stockade
from stockade.cli.sockets import open_socket
from tests.client import eventually, refusal
from tests.stack import Stack

LIMIT = 8
PASSWORD = "a long enough phrase"


@pytest.fixture(scope="module")
def installation():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as running:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        try:
            stack = running.enter_context(Stack(MAX_OPEN_REQUESTS=LIMIT))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        yield stack


def tool_call(name, **arguments):
    return {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": name, "arguments": arguments},
    }


def send(client, method, path, body=None):
    """A request on a socket of its own, whose answer is left unread."""
    data = json.dumps(body) if body else ""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    connection.sendall(
        f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {client.token}\r\n"
        "Accept: application/json, text/event-stream\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    return connection


def refused_of(connections):
    poller = select.poll()
    for connection in connections:
        poller.register(connection, select.POLLIN)
    answered = {descriptor for descriptor, _ in poller.poll(0)}
    return [
        each
        for each in connections
        if each.fileno() in answered and each.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 429"
    ]


@contextmanager
def at_the_limit(client, *request, count=LIMIT + 1, limit=LIMIT):
    """On leaving, every client vanishes."""
    with ExitStack() as opened:
        connections = [opened.enter_context(send(client, *request)) for _ in range(count)]
        eventually(lambda: len(refused_of(connections)) >= count - limit, 90)
        assert len(refused_of(connections)) == count - limit
        yield connections


def wait_on(session, command):
    return "GET", f"/api/v1{session.path}/commands/{command['id']}?wait_seconds=300"


def sockets_of(pid):
    return sum(
        os.path.realpath(entry.path).rpartition("/")[2].startswith("socket:")
        for entry in os.scandir(f"/proc/{pid}/fd")
    )


def test_each_process_raises_its_descriptor_limit(stack):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for name, wanted in (("web", 65_536), ("worker", 65_536), ("node", 524_288)):
        assert resource.prlimit(stack.pid(name), resource.RLIMIT_NOFILE)[0] == min(wanted, hard)


def test_a_tenant_at_its_limit_is_refused_at_every_edge_and_can_still_stop_its_work(stack):
    tenant = stack.tenant()
    owner, teammate = stack.member(tenant, password=PASSWORD), stack.member(tenant)
    session, other, bystander = owner.session(), owner.session(), stack.member(stack.tenant()).session()
    waited, first, second = session.start("sleep 600"), other.start("sleep 600"), other.start("sleep 600")
    terminal = session.terminal()
    headers = {"Accept": "application/json, text/event-stream"}
    with httpx.Client(base_url=stack.url, trust_env=False) as browser:
        browser.get("/login")
        csrf = next(value for name, value in browser.cookies.items() if "csrf" in name)
        form = {"username": owner.username, "password": PASSWORD, "csrfmiddlewaretoken": csrf}
        assert browser.post("/login", data=form).status_code == 302

        with at_the_limit(owner, *wait_on(session, waited)):
            for refused in (
                teammate.post("/sessions", json={}),
                session.request("GET", f"/commands/{waited['id']}/stream"),
                session.request("PUT", "/files?path=a", content=b"a"),
                owner.post(f"{stack.url}/mcp", json=tool_call("run", session=session.id, command="true")),
                owner.post(f"{stack.url}/sandboxes", json={}, headers={"X-API-Key": owner.token}),
                browser.get(f"{session.path}/files/download?path=/etc/passwd"),
            ):
                assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2"), refused.url
            with pytest.raises(InvalidStatus) as handshake, terminal.viewer():
                pass
            answer = handshake.value.response
            assert (answer.status_code, answer.headers["Retry-After"]) == (429, "2")

            assert bystander.sh("echo fine") == "fine"
            assert session.get()["state"] == "running"
            assert browser.get("/").status_code == 200
            assert other.ok("POST", f"/commands/{first['id']}/cancel")["state"] == "cancelled"
            cancel = tool_call("wait_for_command", session=other.id, command_id=second["id"], cancel=True)
            assert "cancelled" in owner.post(f"{stack.url}/mcp", json=cancel, headers=headers).text
            other.suspend()
            assert other.ok("DELETE")["state"] == "ended"
            assert refusal(session.request("POST", "/commands", json={"command": "true"})) == (
                429,
                "rate_limited",
            )


def all_slots_are_free(session, command):
    with ExitStack() as opened:
        path = f"{session.path}/commands/{command['id']}/stream"
        streams = [opened.enter_context(session.client.stream("GET", path)) for _ in range(LIMIT)]
        return all(stream.status_code == 200 for stream in streams)


@pytest.mark.parametrize("kind", ["wait", "stream", "run", "tool", "screen"])
def test_a_wait_ends_in_web_and_in_the_node_when_its_client_goes(stack, session, kind):
    command, node = session.start("sleep 600"), stack.pid("node")
    terminal = session.terminal().id if kind == "screen" else None
    path, before = f"/api/v1{session.path}/commands", sockets_of(node)
    wait = {"session": session.id, "wait_seconds": 300}
    requests = {
        "wait": wait_on(session, command),
        "stream": ("GET", f"{path}/{command['id']}/stream"),
        "run": ("POST", path, {"command": "sleep 600", "wait_seconds": 300}),
        "tool": ("POST", "/mcp", tool_call("wait_for_command", command_id=command["id"], **wait)),
        "screen": ("POST", "/mcp", tool_call("terminal", terminal_id=terminal, wait_for="never", **wait)),
    }
    with at_the_limit(session.client, *requests[kind]):
        eventually(lambda: kind == "screen" or sockets_of(node) > before + LIMIT // 2)
    eventually(lambda: sockets_of(node) <= before + 1)
    eventually(lambda: all_slots_are_free(session, command))
    # Only the waits ended. The commands go on.
    states = [each["state"] for each in session.ok("GET", "/commands")["items"]]
    assert states == ["running"] * (1 + LIMIT if kind == "run" else 1)


def test_a_client_that_goes_before_its_body_is_parsed_causes_no_error(stack, session):
    logged, path = len(stack.log), f"/api/v1{session.path}"
    for number in range(60):
        with send(session.client, "PATCH", path, {"name": "renamed"}):
            # The moment that matters is between the view's start and its reading of the body.
            time.sleep(number / 10_000)
    # Those that were given up may still hold every slot.
    eventually(lambda: session.request("PATCH", json={"name": "last"}).status_code == 200)
    assert "Traceback" not in stack.log[logged:]


def test_a_wait_in_the_queue_ends_when_its_client_goes(stack):
    owner = stack.member(stack.tenant(quota={"max_running": 1}))
    session = owner.session()
    command = session.start("sleep 600")
    with at_the_limit(owner, "POST", "/api/v1/sessions", {"wait_seconds": 300}):
        pass
    eventually(lambda: all_slots_are_free(session, command))


def test_the_client_tries_again_until_there_is_room(stack, session):
    command, terminal = session.start("sleep 600"), session.terminal()

    async def attach(client):
        async with open_socket(client, f"/ws/terminals/{terminal.id}") as opened:
            return json.loads(await opened.recv())["type"]

    with (
        ThreadPoolExecutor() as threads,
        at_the_limit(session.client, *wait_on(session, command)) as connections,
        stockade.Client(stack.url, session.client.token) as client,
    ):
        attached = threads.submit(asyncio.run, attach(client))
        threading.Timer(0.5, lambda: [each.close() for each in connections]).start()
        assert client.session(session.id).run("echo in").stdout == "in\n"
        assert attached.result() == "state"


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_2000_waits_at_the_default_limit():
    with Stack() as stack:
        session, bystander = (stack.member(stack.tenant()).session() for _ in range(2))
        command = session.start("sleep 600")
        with at_the_limit(session.client, *wait_on(session, command), count=2000, limit=512) as connections:
            assert bystander.sh("echo fine") == "fine"
            # Every wait wakes it at the same moment.
            session.suspend()
            session.until(state="running")
            assert bystander.sh("echo fine") == "fine"
            for connection in connections[::2]:
                connection.close()
            assert bystander.sh("echo fine") == "fine"
            assert session.ok("POST", f"/commands/{command['id']}/cancel")["state"] == "cancelled"
        assert "Traceback" not in stack.log
