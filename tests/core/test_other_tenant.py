"""Every route, page and websocket, found from the URL tables, with another tenant's ids."""

import re
import uuid
from itertools import product

import httpx
import pytest
from django.urls import URLResolver, get_resolver
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from console.e2b.urls import urlpatterns as e2b_patterns
from console.sockets.routes import urlpatterns as socket_patterns
from tests.client import Session, eventually

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
PARAMETER = re.compile(r"<(?:\w+:)?(\w+)>")
# Valid bodies, so that a refusal cannot be the 422 that any id would get.
BODIES = {
    "commands": {"command": "touch reached"},
    "executions": {"code": "open('reached', 'w')"},
    "input": {"text": "touch reached\r"},
    "rollback": {"checkpoint": str(uuid.uuid4())},
    "templates/<template_name>": {"shared": True},
    "previews": {"port": 8000},
    "hold": {"seconds": 60},
    "shares/<username>": {"access": "control"},
    "members": {"username": "intruder", "role": "manager"},
    "members/<username>": {"role": "manager"},
    "transfer": {"transfer_to": "operator"},
    "invitations": {"role": "manager"},
    "tokens": {"username": "operator"},
    "users/<username>": {"active": False},
    "credentials/<name>": {"secret": "replaced"},
    "credentials/<username>/<name>": {"secret": "replaced", "hosts": "api.example.com"},
    "credentials/new": {
        "name": "new",
        "env": "NEW",
        "hosts": "a.example.com",
        "kind": "static",
        "secret": "s",
    },
    "images": {"name": "intruder", "source": "docker://intruder.example.com/tools"},
    "egress-denials/<denial_id>/allow": {"scope": "always"},
    "network": {"host": "intruder.example.com"},
    "runtime-classes/<class_name>": {"allow_root": False},
    "images/<image>": {"revoked": True},
    "runtime-builds/<digest>": {"revoked": True},
}
# A link's secret is not an id: it works for whoever holds it.
NOT_IDS = {"secret", "port"}
# These refuse anyone else before they look at an id.
FOR_THE_OPERATOR = (
    "/admin/",
    "/api/v1/nodes/",
    "/api/v1/operator-",
    "/api/v1/orphans/",
    "/api/v1/users/",
    "/api/v1/runtime-builds/",
    "/api/v1/runtime-classes/",
)
# These name their tenant in the query.
LISTS = (
    "/api/v1/sessions",
    "/api/v1/events",
    "/api/v1/templates",
    "/api/v1/credentials",
    "/api/v1/egress-rules",
    "/api/v1/images",
    "/api/v1/webhooks",
    "/api/v1/egress-denials",
    "/",
    "/sessions/new",
)


def routes(patterns, prefix="/"):
    for pattern in patterns:
        route = prefix + str(pattern.pattern)
        yield from routes(pattern.url_patterns, route) if isinstance(pattern, URLResolver) else [route]


def objects_of(client):
    """One of everything, by the name that routes give its id."""
    session, tenant = client.session(), f"/tenants/{client.tenant}"
    name, host = f"key-{uuid.uuid4().hex}", f"{uuid.uuid4().hex}.example.com"
    client.ok("POST", "/credentials", name=name, env="KEY", hosts=[host], secret="secret", shared=True)
    session.run(f"curl -s https://refused.{host}")
    eventually(lambda: client.ok("GET", "/egress-denials")["items"])
    job = client.ok("POST", "/jobs", steps=[{"command": "echo made > /output/made.txt"}], wait_seconds=100)
    # Its last events must not land while the test compares the trail.
    Session(client, job["session"]).until(state="ended")
    # Its host has a private address, so the import fails before any connection.
    client.ok("POST", "/egress-rules", host=host)
    image = client.ok("POST", "/images", name=name, source=f"docker://{host}/tools", wait_seconds=100)
    checkpoint = session.ok("POST", "/checkpoints", memory=False)
    template = client.ok("POST", "/templates", name=name, checkpoint=checkpoint["id"])
    # Its host has a private address too.
    webhook = client.ok("POST", "/webhooks", url=f"https://{host}/", kinds=["member_added"])
    return {
        "webhook_id": webhook["id"],
        "delivery_id": client.ok("POST", f"/webhooks/{webhook['id']}/test")["id"],
        "image": image["id"],
        "image_id": image["id"],
        "template_id": template["id"],
        "template_name": template["id"],
        "job_id": job["id"],
        "publication_id": job["publication"]["id"],
        "artifact_id": job["publication"]["artifacts"][0]["id"],
        "name": name,
        "host": host,
        "denial_id": str(client.ok("GET", "/egress-denials")["items"][0]["id"]),
        "rule_id": client.ok("POST", "/egress-rules", host=host)["id"],
        "digest": client.ok("GET", "/images")["items"][0]["digest"],
        "slug": client.tenant,
        "username": client.username,
        "token_id": client.token_id,
        "invitation_id": client.ok("POST", f"{tenant}/invitations", role="member")["id"],
        "upload_id": client.post("/uploads?name=notes.txt", content=b"notes").json()["id"],
        "session_id": session.id,
        "checkpoint_id": checkpoint["id"],
        "command_id": session.start("sleep 600", stdin=True)["id"],
        "execution_id": session.execute("1")["id"],
        "kernel_name": "default",
        "terminal_id": session.terminal().id,
        "preview_id": session.ok("POST", "/previews", port=8000)["id"],
        "port": "8000",
        # Its routes are the operator's, and refuse others before they look at it.
        "mapping_id": str(uuid.uuid4()),
        "class_name": "gvisor",
        "driver": "gvisor",
        "node_name": "local",
    }


def attempts(route, own, theirs):
    """Pairs of paths: each mix of own and foreign ids, and the same with ids that nobody has."""
    names = [name for name in PARAMETER.findall(route) if name not in NOT_IDS]
    unknown = {name: str(uuid.uuid4()) for name in names}
    for mix in product([False, True], repeat=len(names)):
        if foreign := [name for name, chosen in zip(names, mix, strict=True) if chosen]:
            choices = (own | {name: source[name] for name in foreign} for source in (theirs, unknown))
            yield [PARAMETER.sub(lambda found, ids=ids: ids[found[1]], route) for ids in choices]


def signed_in(stack, client):
    browser = httpx.Client(base_url=stack.url, trust_env=False, follow_redirects=True, timeout=60)
    page = browser.get(stack.cli("login-link", client.username)).text
    browser.headers["X-CSRFToken"] = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page)[1]
    return browser


def gist(response, path):
    """What a reply gives away, apart from its CSRF tokens and the ids that were asked for."""
    text = re.sub(r"[0-9A-Za-z]{64}", "", response.text).replace(path, "")
    for part in sorted(path.split("/"), key=len, reverse=True)[:3]:
        # A denial's id is a small number, whose digits are all over a page.
        if not part.isdigit():
            text = text.replace(part, "")
    return response.status_code, text


def test_no_route_tells_another_tenants_id_from_an_unknown_one(stack):
    victim, intruder = (stack.member(stack.tenant(), "manager") for _ in range(2))
    theirs, own = objects_of(victim), objects_of(intruder)
    browser, trail = signed_in(stack, intruder), victim.ok("GET", "/events")
    tried, wrong = set(), []
    # tests/harnesses/test_e2b.py tries E2B's routes, which have a key and ids of their own.
    for route in set(routes(get_resolver().url_patterns)) - set(routes(e2b_patterns)):
        is_api = route.startswith("/api/")
        body = next((body for ending, body in BODIES.items() if route.endswith(f"/{ending}")), {})
        for paths, method in product(attempts(route, own, theirs), METHODS):
            options = {"json": body} if is_api else {"data": body}
            real, unreal = (
                gist(
                    (intruder if is_api else browser).request(method, f"{stack.url}{path}?path=x", **options),
                    path,
                )
                for path in paths
            )
            revokes = (method, route) == ("PATCH", "/api/v1/images/<image>")
            expected = 403 if revokes or route.startswith(FOR_THE_OPERATOR) else 404
            if real[0] != 405:
                tried.add((method, route))
                if real[0] != expected or real != unreal:
                    wrong.append((method, route, real[0], unreal[0]))
    assert not wrong, "\n".join(map(str, wrong))
    assert len(tried) > 80

    for route in routes(socket_patterns):
        for path in (path for paths in attempts(route, own, theirs) for path in paths):
            with pytest.raises(InvalidStatus, match="404"):
                intruder.websocket(path)
    for route in LISTS:
        client = intruder if route.startswith("/api/") else browser
        assert client.get(f"{stack.url}{route}?tenant={victim.tenant}").status_code == 404
    own_pages = [
        f"/tenants/{intruder.tenant}/{page}"
        for page in ("credentials", "network", "audit", "audit.csv", "usage")
    ]
    for route in (*LISTS, *own_pages, f"/sessions/{own['session_id']}/settings"):
        shown = (intruder if route.startswith("/api/") else browser).get(f"{stack.url}{route}")
        assert shown.status_code == 200
        assert not [name for name in ("session_id", "name", "host", "rule_id") if theirs[name] in shown.text]
    assert browser.get("/admin/images").status_code == 403
    assert intruder.get(f"/egress-denials?session={theirs['session_id']}").status_code == 404
    for method, path, body in [
        ("POST", "/credentials", {"name": "new", "env": "NEW", "hosts": ["a.example.com"], "secret": "s"}),
        ("POST", "/egress-rules", {"host": "intruder.example.com"}),
        *((method, f"/credentials/{theirs['name']}", {}) for method in ("GET", "PATCH", "DELETE")),
    ]:
        assert intruder.request(method, f"{path}?tenant={victim.tenant}", json=body).status_code == 404
    borrowed = {"credentials": [theirs["name"]]}
    assert intruder.patch(f"/sessions/{own['session_id']}", json=borrowed).status_code == 422
    assert browser.post(f"/sessions/{own['session_id']}/settings", data=borrowed).status_code == 422
    assert intruder.post(f"/sessions?tenant={victim.tenant}").status_code == 404
    assert intruder.post("/sessions", json={"template": theirs["template_id"]}).status_code == 422
    assert (
        intruder.post("/templates", json={"name": "a", "checkpoint": theirs["checkpoint_id"]}).status_code
        == 404
    )
    assert victim.ok("GET", "/events") == trail
    for client, ids in ((victim, theirs), (intruder, own)):
        client.delete(f"/templates/{ids['template_id']}")
        client.delete(f"/webhooks/{ids['webhook_id']}")


def test_a_websocket_takes_the_cookie_only_from_our_own_pages(stack, session):
    address = f"{stack.url.replace('http', 'ws')}/ws/terminals/{session.terminal().id}"
    cookies = signed_in(stack, session.client).cookies
    headers = {"Cookie": "; ".join(f"{name}={value}" for name, value in cookies.items())}
    with connect(address, additional_headers=headers, origin=stack.url, proxy=None) as socket:
        assert '"can_type": true' in socket.recv(30)
    for origin in (None, "null", "http://example.com", f"http://127.0.0.1:{stack.port + 1}"):
        with pytest.raises(InvalidStatus, match="403"):
            connect(address, additional_headers=headers, origin=origin, proxy=None)
    with pytest.raises(InvalidStatus, match="401"):
        connect(address, origin=stack.url, proxy=None)
