"""One installation, set up as deploy/ suggests: behind nginx, with JSON logs and a token for the scraper."""

import hashlib
import json
import re
import time
from urllib.parse import urlencode

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.client import Client, Session, Viewer, eventually, refusal
from tests.operations.proxy import PREVIEW_DOMAIN, Proxy
from tests.operations.scraping import samples
from tests.pages import hostile_app
from tests.pages.support import headless_chromium
from tests.stack import Stack

METRICS_TOKEN = "scrape-" * 6
REQUESTS_PER_MINUTE = 90


@pytest.fixture(scope="module")
def proxy():
    proxy = Proxy()
    stack = Stack(
        PUBLIC_URL=proxy.named_url,
        PREVIEW_DOMAIN=PREVIEW_DOMAIN,
        LOG_FORMAT="json",
        LOG_LEVEL="info",
        METRICS_TOKEN=METRICS_TOKEN,
        REQUESTS_PER_MINUTE=REQUESTS_PER_MINUTE,
    )
    with stack, proxy.in_front_of(stack):
        yield proxy


@pytest.fixture(scope="module")
def session(proxy):
    return proxy.member().session()


def records(stack, **wanted):
    lines = [json.loads(line) for line in stack.log.split("\n")[:-1] if line.startswith("{")]
    return [line for line in lines if wanted.items() <= line.items()]


def test_a_person_signs_in_posts_a_form_and_types_in_a_terminal(proxy, session):
    browser, link = proxy.browser(), proxy.stack.cli("login-link", session.client.username)
    assert link.startswith(f"{proxy.named_url}/login/link/")
    plain = httpx.get(f"http://127.0.0.1:{proxy.plain_port}/login?next=/", trust_env=False)
    assert (plain.status_code, plain.headers["Location"]) == (308, f"{proxy.url}/login?next=/")

    page = browser.get(link.removeprefix(proxy.named_url), follow_redirects=True)
    assert page.headers["Strict-Transport-Security"] == "max-age=31536000"
    assert {cookie.secure for cookie in browser.cookies.jar} == {True}
    form = {"csrfmiddlewaretoken": re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.text)[1]}

    cookies = {"Cookie": "; ".join(f"{name}={value}" for name, value in browser.cookies.items())}
    address = f"wss://127.0.0.1:{proxy.port}/ws/terminals/{session.terminal().id}"
    with connect(address, additional_headers=cookies, origin=proxy.url, ssl=proxy.tls, proxy=None) as socket:
        socket.send(b"echo $((6 * 7))nd\r")
        Viewer(socket).read_until(b"42nd")

    assert browser.post("/logout", data=form, headers={"Origin": "https://example.com"}).status_code == 403
    assert browser.post("/logout", data=form, headers={"Origin": proxy.url}).status_code == 302
    assert browser.get("/").headers["Location"].startswith("/login")

    access_log = (proxy.folder / "stockade.log").read_text()
    assert "/login/link/[hidden]" in access_log
    assert link.rpartition("/")[2] not in access_log + proxy.stack.log
    assert records(proxy.stack, route="/login/link/<secret>", status=302)
    assert records(
        proxy.stack, route="/ws/terminals/<terminal_id>", status=101, actor=session.client.username
    )


def test_an_event_arrives_while_its_command_still_runs(session):
    command = session.start("echo first; read line; echo $line", stdin=True)
    with session.stream(command) as events:
        assert "first" in str(next(event for event in events if event[1] == "stdout"))
        session.ok("POST", f"/commands/{command['id']}/stdin", text="second\n")
        assert "second" in str(list(events))


def test_a_large_upload_passes_through_unbuffered(proxy, session):
    piece = bytes(range(256)) * 4096

    def pieces():
        yield piece
        # A proxy that buffered would pass on nothing until the last piece.
        eventually(lambda: int(session.sh("du -sk /workspace | cut -f1")) > 256 or time.sleep(0.5))
        yield from [piece] * 31

    assert session.request("PUT", "/files?path=large", content=pieces()).is_success
    assert session.sh("sha256sum < large").split()[0] == hashlib.sha256(piece * 32).hexdigest()


def test_the_log_ties_a_request_to_its_audit_event_and_holds_no_secret(proxy, session):
    client = session.client
    response = session.request("POST", "/commands?hush=in-the-query", json={"command": "echo in-the-command"})
    request_id = response.headers["X-Request-ID"]
    [request] = records(proxy.stack, message="request", request_id=request_id)
    assert request.pop("duration_ms") > 0
    assert request.pop("time")
    assert request == {
        "level": "info",
        "logger": "console.traffic",
        "message": "request",
        "method": "POST",
        "route": "/api/v1/sessions/<session_id>/commands",
        "status": response.status_code,
        "actor": client.username,
        "token_id": client.token_id,
        "request_id": request_id,
    }
    whose = {"actor": client.username, "tenant": client.tenant, "session": session.id}
    assert records(
        proxy.stack, message="audit", request_id=request_id, command=response.json()["id"], **whose
    )
    assert records(proxy.stack, logger="console.cli.serve.node")
    assert not [text for text in ("in-the-query", "in-the-command", client.token) if text in proxy.stack.log]
    assert {line["logger"].partition(".")[0] for line in records(proxy.stack)} <= {
        "console",
        "sessions",
        "runtimes",
    }


def test_a_hostile_app_gets_nothing_from_its_viewer_under_a_real_domain(proxy, session):
    # A token of its own, since the others' requests count against a token's rate.
    client, stack = session.client, proxy.stack
    token = stack.operator.ok("POST", f"/tenants/{client.tenant}/tokens", username=client.username)["token"]
    session = Session(Client(proxy.url, token, client.username, client.tenant, tls=proxy.tls), session.id)
    with headless_chromium() as chromium:
        console, outsider = (chromium.new_page(ignore_https_errors=True) for _ in range(2))
        console.goto(stack.cli("login-link", client.username))
        visit = hostile_app.Visit(console, outsider, session)
        assert visit.app.url.endswith(f".{PREVIEW_DOMAIN}:{proxy.port}/")
        # nginx would obey the first, and by default has no room for the second.
        query = urlencode({"X-Accel-Redirect": "/elsewhere", "X-Large": "x" * 6000})
        assert visit.app.evaluate(hostile_app.FETCH, [f"/?{query}", {}]) == "<title>App 8001</title>"
        assert "GET /elsewhere" not in visit.seen(8001)
        visit.check_all()
    logged = (proxy.folder / "stockade-previews.log").read_text()
    assert "/.stockade/enter" in logged
    assert not re.search("ticket=|stk_link_", logged + stack.log)


def test_a_token_past_its_rate_is_told_to_wait_and_no_other_is(proxy, session):
    client, statuses = proxy.member(), []
    while (response := client.get("/me")).status_code == 200:
        statuses.append(200)
        assert len(statuses) < 20 * REQUESTS_PER_MINUTE
    assert len(statuses) >= REQUESTS_PER_MINUTE
    assert (*refusal(response), response.headers["Retry-After"]) == (429, "rate_limited", "1")

    def refused_handshake():
        with pytest.raises(InvalidStatus) as refused:
            client.websocket(f"/ws/sessions/{session.id}/ports/80")
        return refused.value.response.status_code == 429 and refused.value.response

    assert eventually(refused_handshake).headers["Retry-After"] == "1"
    assert session.get()["id"] == session.id
    assert records(proxy.stack, message="rate_limited", token_id=client.token_id)
    eventually(lambda: client.get("/me").status_code == 200)


def test_a_scraper_sees_a_running_session_and_its_pending_artifact(proxy, session):
    def scrape():
        response = proxy.browser().get("/metrics", headers={"Authorization": f"Bearer {METRICS_TOKEN}"})
        return samples(response.raise_for_status().text)

    tenant = session.client.tenant
    session.sh("echo result > /output/result.txt")
    session.publish()
    eventually(lambda: scrape()("worker_up"))
    value = scrape()
    assert (value("node_up"), value("sessions", state="running"), value("queue_length")) == (1, 1, 0)
    assert value("pending_artifacts", tenant=tenant) == 1
    memory = value("tenant_usage", tenant=tenant, resource="memory_bytes")
    assert memory == session.get()["limits"]["memory_mb"] * 2**20
    assert (
        memory
        <= value("host_usage", resource="memory_bytes")
        <= value("host_capacity", resource="memory_bytes")
    )
    route = {"method": "POST", "route": "/api/v1/sessions/<session_id>/publications"}
    assert value("http_requests_total", status="201", **route) == 1
    assert value("http_request_duration_seconds_count", **route) == 1
