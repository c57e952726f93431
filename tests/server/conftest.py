import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from websockets.sync.client import connect

ROOT = Path(__file__).parents[2]


class RunningServer:
    def __init__(self, log: Path, **options):
        self.log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.server.sample_app"],
                cwd=ROOT,
                env=os.environ | {"SERVER_OPTIONS": json.dumps(options)},
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        port = self.process.stdout.readline()
        assert port, log.read_text()
        self.port = int(port)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=60, trust_env=False)

    def connect(self, request: str = "") -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(request.replace("\n", "\r\n").encode())
        return connection

    def websocket(self, path: str):
        url = f"ws://127.0.0.1:{self.port}{path}"
        return connect(url, proxy=None, ping_interval=None, compression=None, max_queue=4)

    def open_gate(self, name: str) -> None:
        self.http.get("/open", params={"gate": name}).raise_for_status()

    def wait_for(self, name: str) -> None:
        self.http.get("/wait", params={"gate": name}).raise_for_status()

    def peak_memory_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    def stop(self) -> None:
        self.http.close()
        self.process.kill()
        self.process.communicate()


def _serve(tmp_path_factory, **options):
    running = RunningServer(tmp_path_factory.mktemp("server") / "log", **options)
    yield running
    running.stop()
    assert "twisted:" not in running.log.read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield from _serve(tmp_path_factory)


@pytest.fixture
def own_server(tmp_path_factory):
    yield from _serve(tmp_path_factory)


@pytest.fixture(scope="module")
def impatient_server(tmp_path_factory):
    yield from _serve(tmp_path_factory, client_timeout_seconds=1, ping_interval=0.5, ping_timeout=3)
