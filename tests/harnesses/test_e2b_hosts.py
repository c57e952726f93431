"""The addresses that `get_host` gives."""

from datetime import UTC, datetime, timedelta

import e2b
import httpx
import pytest
from e2b import Sandbox

from tests.client import Session, eventually

PUBLIC = {"allow_public_traffic": True}
ECHO = """
from http.server import *
class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.end_headers(); self.wfile.write(bytes(self.headers))
HTTPServer(("127.0.0.1", 3000), Echo).serve_forever()
"""


def test_a_port_is_private_unless_public_traffic_is_asked_for(stack, owner, sdk):
    private, public = Sandbox.create(), Sandbox.create(network=PUBLIC)

    def visit(sandbox, token=None):
        # Not every resolver knows that names under .localhost are loopback.
        headers = {"Host": sandbox.get_host(3000)} | ({"E2b-Traffic-Access-Token": token} if token else {})
        return httpx.get(stack.url, headers=headers, trust_env=False, timeout=60)

    for sandbox in (private, public):
        sandbox.commands.run(f"python3 -c '{ECHO}'", background=True).disconnect()
    token = private.traffic_access_token
    assert private.get_host(3000) == f"3000-{private.sandbox_id}.localhost:{stack.port}"
    eventually(lambda: visit(private, token).is_success and visit(public).is_success)
    assert "Host:" in visit(private, token).text.title()
    assert token not in visit(private, token).text
    assert [visit(private).status_code, visit(private, public.traffic_access_token).status_code] == [401, 401]
    as_access_token = {"X-Access-Token": token, "E2b-Sandbox-Id": private.sandbox_id}
    assert httpx.get(f"{stack.url}/health", headers=as_access_token, trust_env=False).status_code == 401

    session = Session(owner, public.sandbox_id)
    (link,) = session.ok("GET", "/previews")["items"]
    assert datetime.fromisoformat(link["expires_at"]) <= datetime.now(UTC) + timedelta(days=1)
    assert [each["detail"]["access"] for each in session.events("preview_created")] == ["link"]
    public.pause()
    assert "paused" in visit(public).text
    session.ok("DELETE", f"/previews/{link['id']}")
    assert visit(public).status_code == 401

    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed")
    assert visit(private, token).status_code == 403
    with pytest.raises(e2b.SandboxException, match="without review"):
        Sandbox.create(network=PUBLIC)
    assert len(Sandbox.list().next_items()) == 2
    owner.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{owner.token_id}")
    assert visit(private, token).status_code == 401
