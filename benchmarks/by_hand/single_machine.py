"""The figures of docs/performance.md that have no peer. That page says how to run this."""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from tests.egress.support import CURL, add_credential
from tests.servers import Server
from tests.stack import Stack, resident_mb

MB = 1_000_000


def timed(name, rounds, work, before=lambda: None):
    samples = []
    for _ in range(rounds):
        before()
        began = time.perf_counter()
        work()
        samples.append((time.perf_counter() - began) * 1000)
    p95 = statistics.quantiles(samples, n=20, method="inclusive")[-1]
    print(f"{name}: p50 {statistics.median(samples):.1f} ms, p95 {p95:.1f} ms, of {rounds}")


FILL = """
from django.utils import timezone
from sessions.models import Session, Tenant

model, tenants = Session.objects.get(), list(Tenant.objects.all())
own = ("_state", "id", "tenant_id", "state")
fields = {name: value for name, value in vars(model).items() if name not in own}
Session.objects.bulk_create(
    Session(
        **fields | {"changed_at": timezone.now()},
        tenant=tenants[number % len(tenants)] if number % 2 else model.tenant,
        state="suspended" if number >= 1000 else "queued",
    )
    for number in range(10_000)
)
"""


def crowded_database(stack):
    """10,000 sessions of 30 tenants, of which 1,000 are queued. Half of each are the caller's."""
    operator, (tenant, *_) = stack.operator, [stack.tenant() for _ in range(29)]
    client, other = stack.member(tenant, "manager"), stack.member(tenant)
    client.session().suspend()
    operator.ok("PATCH", "/capacity", max_running=1)
    with stack.paused("worker"):
        subprocess.run([sys.executable, "manage.py", "shell", "-v0", "-c", FILL], env=stack.env, check=True)
        operator.ok("POST", "/sessions?tenant=default", wait_seconds=0)
        for name, who, path in (
            ("100 sessions, as a manager", client, "/sessions"),
            ("100 sessions, as the operator", operator, "/sessions"),
            ("A member's sessions, who has none", other, "/sessions"),
            ("100 queued sessions, with their places", client, "/sessions?state=queued"),
            ("30 tenants, with their usage", operator, "/tenants"),
        ):
            timed(name, 50, partial(who.ok, "GET", path))
        timed("Create a session that must queue", 50, lambda: client.ok("POST", "/sessions", wait_seconds=0))


def transfers(stack):
    session, web, block = stack.operator.session(), stack.pid("web"), bytes(range(250)) * 4000

    def upload():
        session.request("PUT", "/files?path=big", content=(block for _ in range(200))).raise_for_status()

    def download():
        with session.client.stream("GET", f"{session.path}/files?path=big") as response:
            assert sum(map(len, response.iter_raw())) == 200 * MB

    for name, work in (("Upload", upload), ("Download", download)):
        Path(f"/proc/{web}/clear_refs").write_text("5")
        before, began = resident_mb(web), time.perf_counter()
        work()
        rate, peak = 200 / (time.perf_counter() - began), resident_mb(web, "VmHWM")
        print(f"{name} of 200 MB: {rate:.0f} MB/s; web went from {before:.1f} to a peak of {peak:.1f} MiB")
    session.ok("DELETE")


KEPT_ALIVE = """
import http.client, os, statistics, sys, time
host, port, through_proxy = sys.argv[1], int(sys.argv[2]), "https_proxy" in os.environ
connection = http.client.HTTPSConnection("127.0.0.1", 47128 if through_proxy else port)
if through_proxy:
    connection.set_tunnel(host, port)
else:
    connection._context.check_hostname = False
samples = []
for _ in range(500):
    began = time.perf_counter()
    connection.request("GET", "/", headers={"Authorization": "Bearer " + os.environ.get("API_KEY", "")})
    connection.getresponse().read()
    samples.append((time.perf_counter() - began) * 1000)
print(statistics.median(samples))
"""


DOWNLOAD = """
import sys, time, urllib.request
reply, buffer, began = urllib.request.urlopen(sys.argv[1]), bytearray(2**20), time.perf_counter()
while reply.readinto(buffer):
    pass
print(int(reply.headers["Content-Length"]) / (time.perf_counter() - began))
"""


def gateway(stack):
    with Server() as swapped, Server(name="other") as tunnelled:
        add_credential(stack.operator, swapped)
        session = stack.operator.session(credentials=["key"], limits={"cpus": 2})
        for name, server in (("With a credential", swapped), ("Tunnelled", tunnelled)):
            stack.allow("default", server)
            download = f"{CURL} -o /dev/null -w '%{{speed_download}}' {server.url}/zeros?mb=300"
            rate = statistics.median(float(session.sh(download)) for _ in range(3)) / MB
            by_python = ["python3", "-c", DOWNLOAD, f"{server.url}/zeros?mb=300"]
            python_rate = (
                statistics.median(float(session.run(argv=by_python)["stdout"]) for _ in range(3)) / MB
            )
            print(f"{name}: {rate:.0f} MB/s to curl, and {python_rate:.0f} MB/s to Python")
            argv = ["python3", "-c", KEPT_ALIVE, server.host, str(server.port)]
            inside = float(session.run(argv=argv)["stdout"])
            trust = {"SSL_CERT_FILE": stack.env["STOCKADE_EXTRA_CA"]}
            direct = float(subprocess.check_output([sys.executable, *argv[1:]], env=trust))
            print(f"{name}: a request takes {inside:.2f} ms, and {direct:.2f} ms from the host")
        session.ok("DELETE")


def revocation(stack):
    with Server() as server:
        stack.allow("default", server)
        session = stack.operator.session()

        def start_download():
            add_credential(stack.operator, server, name="brief")
            session.ok("PATCH", credentials=["brief"])
            downloads.append(session.start(f"{CURL} -N {server.url}/drip"))
            with session.stream(downloads[0]) as events:
                next(events)

        def revoke():
            stack.operator.ok("DELETE", "/credentials/brief")
            session.wait(downloads.pop())

        downloads = []
        timed("Revoke, to the end of an open download", 10, revoke, before=start_download)
        session.ok("DELETE")


BENCHMARKS = {each.__name__: each for each in (transfers, gateway, revocation)}
# It leaves the installation crowded, so it goes last.
BENCHMARKS["crowded_database"] = crowded_database

if __name__ == "__main__":
    with Stack() as installation:
        installation.operator.timeout = 600
        for chosen in sorted(sys.argv[1:] or BENCHMARKS, key=list(BENCHMARKS).index):
            BENCHMARKS[chosen](installation)
