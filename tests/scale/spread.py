"""An installation whose processes share only URLs and keys, as they do on several machines."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psycopg

from tests.client import Client, eventually
from tests.stack import ROOT, Stack, free_port


def make_keys(folder, *names, data="/nonexistent"):
    env = {"PATH": os.environ["PATH"], "STOCKADE_DATA": str(data)}
    command = [sys.executable, "-m", "console.cli", "keys", folder, *names]
    subprocess.run(command, cwd=ROOT, env=env, check=True, capture_output=True)
    return folder


class Spread(Stack):
    """On PostgreSQL and Redis, with the node reached by TLS."""

    def __init__(self, postgres, redis, **settings):
        self.node_port, self.database_url = free_port(), postgres.new_database()
        urls = {"DATABASE_URL": self.database_url, "REDIS_URL": redis.url}
        super().__init__(
            **urls,
            NODE_LISTEN=f"127.0.0.1:{self.node_port}",
            NODE_URL=f"tls://127.0.0.1:{self.node_port}",
            **settings,
        )
        self.keys = make_keys(self._log.with_name("keys"), "127.0.0.1")
        places = {
            "NODE_CERTS": "node",
            "CLIENT_CERTS": "console",
            "SECRET_KEY_FILE": "console/secret.key",
            "KEY_FILE": "console/credentials.key",
        }
        self.env |= {f"STOCKADE_{name}": str(self.keys / path) for name, path in places.items()}

    def no_writers(self):
        """No one lock keeps them all out. `has_stalled_writers` says whether a stopped process has any."""
        return nullcontext()

    def has_stalled_writers(self):
        """Whether a transaction that is open now is still so a moment later."""
        others = """SELECT pid, xact_start FROM pg_stat_activity WHERE datname = current_database()
            AND backend_type = 'client backend' AND xact_start IS NOT NULL AND pid <> pg_backend_pid()"""
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            still_open, deadline = set(connection.execute(others)), time.monotonic() + 0.5
            while still_open and time.monotonic() < deadline:
                time.sleep(0.02)
                still_open &= set(connection.execute(others))
        return bool(still_open)

    @contextmanager
    def another(self, name, **settings):
        """One more web or worker, with an empty data folder and no store."""
        with tempfile.TemporaryDirectory(prefix="stockade-other-", dir="/var/tmp") as folder:
            other = Other(self, name, Path(folder), settings)
            try:
                eventually(
                    lambda: (other.folder / f"{name}.pid").exists() or other.process.poll() is not None, 90
                )
                assert other.process.poll() is None, other.log
                yield other
            finally:
                other.kill()


class Other:
    def __init__(self, stack, name, folder, settings):
        self.port, self.folder = free_port(), folder
        self.url = f"http://127.0.0.1:{self.port}"
        settings = {
            "DATA": folder,
            "IMAGES": folder / "none",
            "PORT": self.port,
            "LOG_LEVEL": "info",
        } | settings
        env = stack.env | {f"STOCKADE_{name}": str(value) for name, value in settings.items()}
        with open(folder / "log", "w") as log:
            command = [sys.executable, "-m", "console.cli", name]
            self.process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def leads(self):
        return re.findall(r"This worker (now|no longer) runs the beat", self.log)[-1:] == ["now"]

    def client(self, like):
        return Client(self.url, like.token, like.username, like.tenant, like.token_id)

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
