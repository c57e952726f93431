"""The public API, as tests use it."""

import json
import ssl
import time
from contextlib import contextmanager

import httpx
from websockets.sync.client import connect

from runtimes.drivers.gvisor.features import Feature

# For plain HTTP. Otherwise each new client spends 20 ms on reading certificates.
TRUSTS_NONE = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def eventually(condition, seconds=30):
    """Wait for a true value and return it. The limit only keeps a failure from hanging."""
    deadline, pause = time.monotonic() + seconds, 0.03
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still not so after {seconds} s"
        time.sleep(pause)
        # Asking often takes the CPU from what is being waited for.
        pause = min(pause * 1.3, 0.25)
    return value


def refusal(response):
    assert response.headers["Content-Type"] == "application/problem+json", response.text
    return response.status_code, response.json()["code"]


class Client(httpx.Client):
    def __init__(self, url, token, username, tenant, token_id=None, *, tls=None):
        headers = {"Authorization": f"Bearer {token}"}
        super().__init__(
            base_url=f"{url}/api/v1", headers=headers, timeout=120, trust_env=False, verify=tls or TRUSTS_NONE
        )
        self.tls = tls
        self.url, self.token, self.username, self.tenant, self.token_id = (
            url,
            token,
            username,
            tenant,
            token_id,
        )

    def ok(self, method, path, /, **body):
        response = self.request(method, path, json=body or None)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def session(self, **fields):
        made = self.ok("POST", f"/sessions?tenant={self.tenant}", **fields)
        assert made["state"] == "running", made
        return Session(self, made["id"])

    def review(self, decision, *artifacts, **fields):
        chosen = [{"id": artifact["id"], "sha256": artifact["sha256"]} for artifact in artifacts]
        return self.post("/reviews", json={"decision": decision, "artifacts": chosen, **fields})

    def websocket(self, path):
        headers = {"Authorization": f"Bearer {self.token}"}
        return connect(
            self.url.replace("http", "ws") + path, additional_headers=headers, proxy=None, ssl=self.tls
        )


class Session:
    def __init__(self, client, session_id):
        self.client, self.id, self.path = client, session_id, f"/sessions/{session_id}"

    def ok(self, method, path="", /, **body):
        return self.client.ok(method, self.path + path, **body)

    def request(self, method, path="", /, **options):
        return self.client.request(method, self.path + path, **options)

    def get(self):
        return self.ok("GET")

    def until(self, seconds=30, **fields):
        return eventually(lambda: fields.items() <= (now := self.get()).items() and now, seconds)

    def until_quiet(self):
        """Frozen, on a build of gVisor that is frozen when idle."""
        from tests import builds

        if builds.has(Feature.SURVIVES_FREEZER):
            return self.until(state="running", frozen=True)
        return self.until(state="running", frozen=False, awake_because=[])

    def run(self, command=None, **fields):
        return self.ok("POST", "/commands", command=command, **{"wait_seconds": 100} | fields)

    def start(self, command, **fields):
        return self.run(command, wait_seconds=0, **fields)

    def wait(self, command):
        return self.ok("GET", f"/commands/{command['id']}?wait_seconds=100")

    def sh(self, command, **fields):
        """Run a command that must succeed, and return what it printed."""
        done = self.run(command, **fields)
        assert (done["state"], done["exit_code"]) == ("exited", 0), done
        return done["stdout"].removesuffix("\n")

    def execute(self, code, **fields):
        return self.ok("POST", "/executions", code=code, **{"wait_seconds": 100} | fields)

    def suspend(self, **fields):
        suspended = self.ok("POST", "/suspend", **fields)
        assert suspended["state"] == "suspended", suspended
        return suspended

    def events(self, kind=""):
        return self.ok("GET", f"/events?limit=500&kind={kind}")["items"]

    @contextmanager
    def stream(self, command, last_id=None):
        """Gives an iterator of (id, name, data)."""
        headers = {"Last-Event-ID": last_id} if last_id else {}
        with self.client.stream(
            "GET", f"{self.path}/commands/{command['id']}/stream", headers=headers
        ) as response:
            assert response.status_code == 200
            yield _server_events(response)

    def publish(self, **fields):
        publication = self.ok("POST", "/publications", **{"wait_seconds": 100} | fields)
        assert publication["state"] == "done", publication
        return publication

    def terminal(self, **fields):
        return Terminal(self, self.ok("POST", "/terminals", **fields)["id"])


def _server_events(response):
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "event" in fields:
            yield fields["id"], fields["event"], json.loads(fields["data"])
            fields = {}


class Terminal:
    def __init__(self, session, terminal_id):
        self.session, self.id, self.path = session, terminal_id, f"/terminals/{terminal_id}"

    def get(self):
        return self.session.ok("GET", self.path)

    def type(self, text):
        self.session.ok("POST", f"{self.path}/input", text=text)

    def text(self):
        return "\n".join(self.session.ok("GET", f"{self.path}/screen")["lines"])

    def shows(self, text):
        try:
            return eventually(lambda: text in (screen := self.text()) and screen)
        except AssertionError:
            raise AssertionError(f"{text!r} is not on the screen:\n{self.text()}") from None

    @contextmanager
    def viewer(self, client=None):
        with (client or self.session.client).websocket(f"/ws/terminals/{self.id}") as socket:
            yield Viewer(socket)


class Viewer:
    def __init__(self, socket):
        self.socket, self.output, self.messages = socket, b"", []

    def read_until(self, condition):
        """`condition` is bytes to wait for, or a function."""
        while not (condition in self.output if isinstance(condition, bytes) else condition()):
            frame = self.socket.recv(30)
            if isinstance(frame, bytes):
                self.output += frame
                self.tell(type="ack", bytes=len(frame))
            else:
                self.messages.append(json.loads(frame))

    def hears(self, **fields):
        self.read_until(lambda: any(fields.items() <= message.items() for message in self.messages))

    def tell(self, **message):
        self.socket.send(json.dumps(message))
