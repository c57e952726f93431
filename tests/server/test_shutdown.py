import pytest
from websockets.exceptions import ConnectionClosed

from tests.server.support import read_to_end, read_until


def test_sigterm_ends_the_server_whatever_is_open(own_server):
    with (
        own_server.connect("GET /wait?gate=never HTTP/1.1\n\n") as poll,
        own_server.connect("GET /half-sent HTTP/1.1\n"),
        own_server.connect("GET /stream HTTP/1.1\n\n") as stream,
        own_server.connect("GET /block HTTP/1.1\n\n") as threaded,
        own_server.connect("GET /download?pieces=100000 HTTP/1.1\n\n") as stalled,
        own_server.websocket("/echo") as websocket,
    ):
        read_until(stream, b"first")
        read_until(threaded, b"first")
        read_until(stalled, b"xxx")

        own_server.process.terminate()

        assert own_server.process.wait(60) == 0
        assert b"shutting_down" in read_to_end(poll)
        assert not read_to_end(stream).endswith(b"0\r\n\r\n")
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv()
        assert closed.value.rcvd.code == 1001
