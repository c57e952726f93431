import time

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.server.support import HANDSHAKE, read_until


def test_text_and_bytes_pass_both_ways(server):
    with server.websocket("/echo") as client:
        for message in ("héllo", b"\x00\xff"):
            client.send(message)
            assert client.recv() == message


def test_a_refused_handshake_is_a_403(server):
    with pytest.raises(InvalidStatus, match="403"), server.websocket("/refuse"):
        pass


@pytest.mark.parametrize(
    ("path", "code"),
    [("/close?code=4403", 4403), ("/close?code=1008", 1008), ("/crash", 1011), ("/return", 1000)],
)
def test_the_close_code_says_how_the_application_ended(server, path, code):
    with server.websocket(path) as client, pytest.raises(ConnectionClosed) as closed:
        client.recv()
    assert closed.value.rcvd.code == code


def test_a_quiet_socket_stays_open_and_one_that_ignores_pings_does_not(impatient_server):
    with (
        impatient_server.websocket("/echo") as quiet,
        impatient_server.connect(f"GET /echo?on_disconnect=deaf HTTP/1.1\n{HANDSHAKE}") as deaf,
    ):
        read_until(deaf, b"101")
        impatient_server.wait_for("deaf")
        quiet.send("still here")
        assert quiet.recv() == "still here"


def test_a_socket_is_not_dropped_for_pongs_that_the_server_has_not_read(impatient_server):
    with impatient_server.websocket("/sink?gate=busy") as client:
        client.send(bytes(300_000))
        time.sleep(6.5)
        impatient_server.open_gate("busy")
        client.send("end")
        assert client.recv() == "300000"
