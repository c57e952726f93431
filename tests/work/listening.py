"""A small server for a sandbox, the list of its ports, and `stockade forward`."""

import json
import subprocess
import sys
from contextlib import contextmanager

from tests.stack import ROOT

# It echoes on each address that it is given, and takes further arguments only to show them.
ECHO = """
import select, socket, sys
addresses = [each.rsplit(":", 1) for each in sys.argv[1].split()]
family = lambda host: socket.AF_INET6 if ":" in host else socket.AF_INET
servers = [socket.create_server((host, int(port)), family=family(host)) for host, port in addresses]
print(flush=True)
while True:
    client = select.select(servers, [], [])[0][0].accept()[0]
    while data := client.recv(999):
        client.send(data)
"""


def serve(session, arguments, user="user"):
    session.request("PUT", "/files?path=echo.py", content=ECHO).raise_for_status()
    session.sh(f"read < <(python3 echo.py {arguments})", user=user)


def ports(session):
    return {each["port"]: each["command"] for each in session.ok("GET", "/ports")["items"]}


@contextmanager
def forwarded(session, port):
    client = session.client
    env = {"STOCKADE_URL": client.url, "STOCKADE_TOKEN": client.token}
    argv = [sys.executable, "-m", "console.cli", "forward", "--json", session.id, f"0:{port}"]
    with subprocess.Popen(argv, cwd=ROOT, env=env, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{json.loads(process.stdout.readline())['port']}"
        finally:
            process.terminate()
