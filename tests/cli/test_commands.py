"""The `stockade` command, run as an operator runs it."""

import os
import re
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.cli.support import ROOT, eventually, is_running


class Stockade:
    def __init__(self, folder):
        self.data = folder / "data"
        self.log = folder / "log"
        self.options = {"cwd": ROOT, "env": os.environ | {"STOCKADE_DATA": str(self.data)}, "text": True}
        self.started = []
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.port = str(spare.getsockname()[1])

    def run(self, *arguments):
        argv = [sys.executable, "-m", "console.cli", *arguments]
        return subprocess.run(argv, capture_output=True, **self.options)

    def up(self):
        with self.log.open("w") as log:
            argv = [sys.executable, "-m", "console.cli", "up", "--port", self.port]
            process = subprocess.Popen(argv, stdout=log, stderr=log, **self.options)
        self.started.append(process)
        eventually(lambda: process.poll() is not None or "login" in self.log.read_text(), seconds=150)
        assert process.poll() is None, self.log.read_text()
        return process

    def children(self):
        return [int(pid) for pid in re.findall(r"started \w+ \(pid (\d+)\)", self.log.read_text())]


@pytest.fixture
def stockade(tmp_path):
    stockade = Stockade(tmp_path)
    yield stockade
    for process in stockade.started:
        process.terminate()
        process.wait()


def test_tokens_can_be_issued_before_the_first_start_even_at_once(stockade):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(stockade.run, ["token"] * 2))
    for result in results:
        assert re.fullmatch(r"stk_[0-9a-f]+\n", result.stdout), result.stderr
    assert stat.S_IMODE(stockade.data.stat().st_mode) == 0o700


def test_a_link_for_an_unknown_user_is_refused_in_one_line(stockade):
    result = stockade.run("login-link", "nobody")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


def test_another_users_data_folder_is_refused(stockade):
    stockade.data.mkdir()
    os.chown(stockade.data, 65534, 65534)
    assert "belongs to the user with id 65534" in stockade.run("token").stderr
    assert os.listdir(stockade.data) == []


@pytest.mark.parametrize("port", ["0", "65536", "http"])
def test_a_bad_port_is_refused(stockade, port):
    assert "a port is a number from 1 to 65535" in stockade.run("up", "--port", port).stderr


def test_up_stops_if_its_port_is_taken(stockade):
    with socket.create_server(("127.0.0.1", int(stockade.port))):
        result = stockade.run("up", "--port", stockade.port)
    assert result.returncode == 1
    assert f"Port {stockade.port} on 127.0.0.1 is taken" in result.stderr


def test_the_node_loads_no_django():
    script = "import sys, console.cli.main, console.cli.serve.node; sys.exit('django' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_up_serves_alone_on_its_folder_and_starts_again_after_a_kill(stockade):
    first = stockade.up()
    address = f"http://127.0.0.1:{stockade.port}"
    assert f"{address}/login/link/" in stockade.log.read_text()
    assert stockade.run("login-link", "operator").stdout.startswith(f"{address}/login/link/")
    assert "already running" in stockade.run("up").stderr
    assert "already running" in stockade.run("worker").stderr
    earlier = stockade.children()

    first.kill()
    first.wait()
    second = stockade.up()
    assert httpx.get(f"{address}/healthz", trust_env=False).status_code == 200

    second.terminate()
    assert second.wait() == 0
    assert len(stockade.children()) == 3
    assert not any(map(is_running, earlier + stockade.children()))
