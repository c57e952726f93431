"""200 MiB pass each way, with a peer that stalls first, and the server grows by less than 20 MiB."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.support import HANDSHAKE, read_until

PIECE = bytes(65536)
PIECES = 3200
TOTAL = len(PIECE) * PIECES
STALL_SECONDS = 1.5


@pytest.fixture
def watched(own_server):
    before = own_server.peak_memory_mb()
    yield own_server
    assert own_server.peak_memory_mb() - before < 20


@pytest.mark.parametrize("headers", [{"Content-Length": str(TOTAL)}, {}], ids=["sized", "chunked"])
def test_upload_to_a_stalled_application(watched, headers):
    body = (PIECE for _ in range(PIECES))
    with ThreadPoolExecutor() as pool:
        response = pool.submit(watched.http.put, "/upload?gate=go", content=body, headers=headers)
        time.sleep(STALL_SECONDS)
        watched.open_gate("go")
        assert response.result().json()["size"] == TOTAL


def test_download_to_a_stalled_client(watched):
    with watched.http.stream("GET", f"/download?pieces={PIECES}") as response:
        time.sleep(STALL_SECONDS)
        assert sum(map(len, response.iter_raw())) == TOTAL


def test_websocket_to_a_stalled_application(watched):
    def flood(client):
        for _ in range(PIECES):
            client.send(PIECE)
        client.send("end")

    with watched.websocket("/sink?gate=go") as client, ThreadPoolExecutor() as pool:
        pool.submit(flood, client)
        time.sleep(STALL_SECONDS)
        watched.open_gate("go")
        assert client.recv() == str(TOTAL)


def test_websocket_to_a_stalled_client(watched):
    with watched.websocket(f"/flood?pieces={PIECES}") as client:
        time.sleep(STALL_SECONDS)
        assert sum(map(len, client)) == TOTAL


@pytest.mark.parametrize(
    ("path", "headers"), [("/download", "\n"), ("/flood", HANDSHAKE)], ids=["http", "ws"]
)
def test_a_sender_is_released_when_its_stalled_client_leaves(watched, path, headers):
    with watched.connect(f"GET {path}?pieces={PIECES}&on_end=released HTTP/1.1\n{headers}") as client:
        read_until(client, b"xxx")
    watched.wait_for("released")
