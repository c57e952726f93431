import hashlib
import os
import time

import httpx
import pytest

from console.server.listening import listen
from runtimes.base.tools import SetupError
from tests.server.support import read_to_end, read_until

MIB = 1024 * 1024


def chunked(body):
    return (body[start : start + 50_000] for start in range(0, len(body), 50_000))


@pytest.mark.parametrize("framing", [bytes, chunked])
@pytest.mark.parametrize(
    ("method", "path", "size", "status"),
    [
        ("POST", "/echo", 0, 200),
        ("POST", "/echo", MIB, 200),
        ("POST", "/echo", MIB + 1, 413),
        ("PUT", "/upload", 3 * MIB, 200),
        ("POST", "/upload", 3 * MIB, 413),
    ],
)
def test_only_uploads_may_pass_the_ordinary_cap(server, framing, method, path, size, status):
    body = os.urandom(size)
    response = server.http.request(method, path, content=framing(body))
    assert response.status_code == status
    if status == 200:
        assert response.json() == {"size": size, "sha256": hashlib.sha256(body).hexdigest()}
    else:
        assert response.headers["content-type"] == "application/problem+json"
        assert response.json()["code"] == "body_too_large"
        assert str(MIB) in response.json()["detail"]


def test_an_upload_past_its_own_cap_is_refused_before_it_is_sent(server):
    with server.connect(f"PUT /upload HTTP/1.1\nContent-Length: {2**40}\nExpect: 100-continue\n\n") as client:
        assert read_to_end(client).startswith(b"HTTP/1.1 413")


def test_a_body_cut_off_at_the_cap_never_looks_complete(server):
    server.http.post("/echo?on_disconnect=cut", content=chunked(bytes(2 * MIB)))
    server.wait_for("cut")


def test_a_body_that_the_client_abandons_never_looks_complete(server):
    server.connect("PUT /upload?on_disconnect=abandoned HTTP/1.1\nContent-Length: 9\n\nhalf").close()
    server.wait_for("abandoned")


def test_continue_is_sent_once_the_application_reads(server):
    with server.connect("PUT /upload HTTP/1.1\nContent-Length: 2\nExpect: 100-continue\n\n") as client:
        assert read_until(client, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"hi")
        read_until(client, b'"size": 2')


def test_an_answer_without_reading_sends_no_continue_and_closes(server):
    with server.connect(
        "PUT /uploads-denied HTTP/1.1\nContent-Length: 9\nExpect: 100-continue\n\n"
    ) as client:
        response = read_to_end(client)
    assert response.startswith(b"HTTP/1.1 401")
    assert b"Connection: close" in response


def test_a_client_that_is_still_sending_gets_the_early_answer(server):
    assert server.http.put("/uploads-denied", content=bytes(20 * MIB)).status_code == 401


def test_an_unread_body_is_never_taken_for_a_request(server):
    body = b"GET /scope HTTP/1.1\r\n\r\n"
    with server.connect(f"POST /denied HTTP/1.1\nContent-Length: {len(body)}\n\n") as client:
        read_until(client, b"401")
        client.sendall(body)
        assert b"root_path" not in read_to_end(client)


def test_pipelined_requests_are_answered_in_order(server):
    requests = "POST /echo HTTP/1.1\nContent-Length: 2\n\nhiGET /denied HTTP/1.1\n\n"
    with server.connect(requests + "GET /scope HTTP/1.1\nConnection: close\n\n") as client:
        responses = read_to_end(client)
    assert responses.index(b'"size": 2') < responses.index(b"HTTP/1.1 401") < responses.index(b"root_path")


def test_forms_reach_the_application_unparsed(server):
    headers = {"Content-Type": "multipart/form-data"}
    assert server.http.post("/echo", content=b"not a form", headers=headers).json()["size"] == 10


@pytest.mark.parametrize(
    "request_text",
    [
        "nonsense\n\n",
        "POST /echo HTTP/1.1\nContent-Length: -1\n\n",
        "POST /echo HTTP/1.1\nContent-Length: 1\nTransfer-Encoding: chunked\n\n",
        "POST /echo HTTP/1.1\nTransfer-Encoding: chunked\n\nzz\n",
        "GET /echo HTTP/1.1\nUpgrade: websocket\nContent-Length: 1\n\n",
        "GET /echo HTTP/1.1\nUpgrade: websocket\n\n",
        "GET /é HTTP/1.1\n\n",
    ],
)
def test_a_malformed_request_is_a_400(server, request_text):
    with server.connect(request_text) as client:
        assert read_to_end(client).startswith(b"HTTP/1.1 400")


def test_head_gets_no_body(server):
    with server.connect("HEAD /download?pieces=3 HTTP/1.1\nConnection: close\n\n") as client:
        assert read_to_end(client).endswith(b"\r\n\r\n")


def test_a_client_cannot_choose_the_root_path(server):
    assert server.http.get("/scope", headers={"Daphne-Root-Path": "/scope"}).json() == {"root_path": ""}


def test_an_application_that_never_answers_is_a_500(server):
    assert server.http.get("/silent").json()["code"] == "internal_error"


def test_a_response_that_fails_halfway_does_not_look_complete(server):
    with pytest.raises(httpx.RemoteProtocolError):
        server.http.get("/half")


def test_a_stream_hears_that_its_client_left(server):
    with server.connect("GET /stream?on_disconnect=left HTTP/1.1\n\n") as client:
        read_until(client, b"first")
    server.wait_for("left")


@pytest.mark.parametrize("prefix", ["/login/link/", "/invitations/"])
def test_secret_links_stay_out_of_the_log(server, prefix):
    assert server.http.get(prefix + "s3cr3t-value").status_code == 500
    log = server.log.read_text()
    assert f"failed on {prefix}[hidden]" in log
    assert "s3cr3t" not in log


@pytest.mark.parametrize(
    "sent", ["", "GET /echo HTTP/1.1\n", "POST /echo HTTP/1.1\nContent-Length: 9\n\nhalf"]
)
def test_a_client_that_goes_silent_mid_request_is_dropped(impatient_server, sent):
    with impatient_server.connect(sent) as client:
        assert read_to_end(client) == b""


def test_a_slow_application_is_never_timed_out(impatient_server):
    upload = "PUT /upload?gate=late HTTP/1.1\nContent-Length: 2\nExpect: 100-continue\n\n"
    with (
        impatient_server.connect("GET /wait?gate=late HTTP/1.1\n\n") as poll,
        impatient_server.connect(upload) as uploader,
    ):
        time.sleep(2.5)
        impatient_server.open_gate("late")
        read_until(uploader, b"Continue")
        uploader.sendall(b"hi")
        read_until(uploader, b'"size": 2')
        read_until(poll, b"200 OK")


def test_a_taken_port_is_named(server):
    with pytest.raises(SetupError, match=f"Port {server.port} on 127.0.0.1 is taken"):
        listen("127.0.0.1", server.port)
