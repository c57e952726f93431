"""Engines that are later than the tests' own, played by a mock."""

import json
import socketserver
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import pytest

from runtimes.drivers.docker import containers
from runtimes.drivers.docker.address import Address
from runtimes.drivers.docker.engine import Engine
from runtimes.drivers.docker.usage import Usage


def volume(installation, size):
    labels = installation and {containers.INSTALLATION: installation, containers.SESSION: "a"}
    return {"Labels": labels, "UsageData": {"RefCount": 1, "Size": size}}


VOLUMES = [volume("ours", 100), volume("ours", 20), volume("ours", -1), volume("other", 3), volume(None, 4)]


def disk_usage(version, volumes, verbose):
    if version < "1.52":
        return {"Volumes": volumes or None}
    usage = {"TotalCount": len(volumes)} if volumes else {}
    return {"VolumeUsage": usage | ({"Items": volumes} if verbose and volumes else {})}


@contextmanager
def mock_engine(version, volumes):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            usage = disk_usage(version, volumes, "verbose" in parse_qs(url.query))
            replies = {"/version": {"ApiVersion": version}, f"/v{version}/system/df": usage}
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps(replies[url.path]).encode())

    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.UnixStreamServer(f"{folder}/socket", Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Engine(Address(f"unix://{folder}/socket"))
        finally:
            server.shutdown()


@pytest.mark.parametrize("version", ["1.41", "1.51", "1.52", "1.53"])
def test_stored_bytes_are_read_from_every_version_of_the_api(version):
    with mock_engine(version, volumes := [*VOLUMES]) as engine:
        usage = Usage(engine, "ours")
        usage._measure()
        assert usage._stored == {"a": 120}
        volumes.clear()
        usage._measure()
        assert usage._stored == {}
