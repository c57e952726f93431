import os
from contextlib import suppress
from pathlib import Path

from runtimes.base.extents import data_extents
from runtimes.storage import pool

SECRET = "real-secret-0123456789"
BEARER = f"Bearer {SECRET}"
CURL = 'curl -sS -H "Authorization: Bearer $API_KEY"'


def add_credential(client, server, **fields):
    kind = {} if fields.get("kind") == "oauth2" else {"secret": SECRET}
    body = {"name": "key", "env": "API_KEY", "hosts": [server.authority]} | kind | fields
    return client.ok("POST", f"/credentials?tenant={client.tenant}", **body)


def add_oauth_credential(client, server, **fields):
    client_fields = {
        "token_url": f"{server.url}/token",
        "client_id": "client",
        "client_secret": "client-secret-value",
    }
    return add_credential(client, server, kind="oauth2", **client_fields | fields)


def denials(client):
    return {(each["host"], each["reason"]) for each in client.ok("GET", "/egress-denials")["items"]}


def files_with(folder, *texts):
    """Volumes are read in the pool, and without their holes, which would take a minute."""
    found = set()
    for root, _, names in os.walk(folder):
        for path in (Path(root, name) for name in names if name != pool.FILE):
            # Other sessions' files come and go.
            with suppress(FileNotFoundError):
                if path.is_symlink() or not path.is_file():
                    continue
                with open(path, "rb") as file:
                    for offset, length in data_extents(file.fileno()):
                        data = os.pread(file.fileno(), length, offset)
                        found |= {str(path) for text in texts if text.encode() in data}
    return "\n".join(found)
