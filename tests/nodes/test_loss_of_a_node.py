"""A session sleeps on one machine, and wakes on another with its memory."""

from tests.egress.support import BEARER, add_credential
from tests.servers import Server

# It reads the certificates and its placeholders once, and counts its requests in memory.
APP = """
import http.server, itertools, os, ssl, sys, urllib.request

trust, numbers = ssl.create_default_context(), itertools.count(1)

class App(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        call = urllib.request.Request(sys.argv[1], headers={"Authorization": f"Bearer {os.environ[self.path[1:]]}"})
        try:
            status = urllib.request.urlopen(call, context=trust).status
        except urllib.error.HTTPError as refusal:
            status = refusal.status
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{next(numbers)} {status}".encode())

http.server.HTTPServer(("127.0.0.1", 8000), App).serve_forever()
"""
ASK = "curl -sS --retry 20 --retry-connrefused --retry-delay 1 http://127.0.0.1:8000"
OTHER_SECRET = "another-secret-0123456789"


def test_vim_and_a_server_outlive_their_node_and_a_revoked_credential_stays_revoked(new_fleet):
    with new_fleet() as fleet, Server() as api:
        owner = fleet.member(fleet.tenant())
        fleet.allow(owner.tenant, api)
        add_credential(owner, api)
        add_credential(owner, api, name="other", env="OTHER_KEY", secret=OTHER_SECRET)
        session = owner.session(credentials=["key", "other"])
        session.request("PUT", "/files?path=/workspace/app.py", content=APP).raise_for_status()
        server = session.start(f"python3 app.py {api.url}")
        assert session.sh(f"{ASK}/API_KEY") == "1 200"
        assert api.authorizations() == [BEARER]
        earlier = session.run("echo an installed file | sudo tee /etc/mine")
        terminal = session.terminal()
        terminal.type("vim -n notes.txt\r")
        terminal.shows("[New]")
        terminal.type("iwritten on the first")
        terminal.shows("written on the first")

        session.suspend()
        asleep = session.until(120, in_bucket=True)
        assert asleep["stored_at"]
        fleet.node_of(session).destroy()
        owner.ok("DELETE", f"/credentials/key?tenant={owner.tenant}")

        terminal.type(" and the second\x1b:wq\r")
        terminal.shows("written")
        awake = session.get()
        assert awake["node"] != asleep["node"]
        assert (awake["last_resume"]["memory"], awake["last_resume"]["revoked"]) == (True, ["key"])
        assert session.sh("until cat notes.txt; do sleep 0.1; done") == "written on the first and the second"
        assert session.sh("cat /etc/mine") == "an installed file"
        assert session.wait(earlier)["stdout"] == "an installed file\n"

        assert session.sh(f"{ASK}/OTHER_KEY") == "2 200"
        assert session.sh(f"{ASK}/API_KEY").startswith("3 ")
        assert f"Bearer {OTHER_SECRET}" in api.authorizations(since=1)
        assert BEARER not in api.authorizations(since=1)
        assert session.ok("GET", f"/commands/{server['id']}")["state"] == "running"

        assert "Traceback" not in fleet.log + fleet.node_of(session).log
