"""HTTP/2 from a real sandbox, against Node's server on loopback."""

import hashlib
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import h2
import hpack
import hyperframe
import pytest

from tests.egress.modules import copy_into
from tests.egress.support import BEARER, CURL, add_credential
from tests.servers import CA

HERE = Path(__file__).parent
VERSION = "-w ' %{http_version}'"


@pytest.fixture
def node(stack, owner, tmp_path):
    host, log = "node.example.com", tmp_path / "heads"
    env = os.environ | {
        "PEM": CA.issue_cert(host).private_key_and_cert_chain_pem.bytes().decode(),
        "HEADS": str(log),
    }
    with subprocess.Popen(["node", HERE / "http2_server.cjs"], env=env, stdout=subprocess.PIPE) as process:
        try:
            port = int(process.stdout.readline())
            server = SimpleNamespace(
                host=host, port=port, authority=f"{host}:{port}", url=f"https://{host}:{port}"
            )
            server.heads = lambda: [json.loads(line) for line in log.read_text().splitlines()]
            stack.allow(owner.tenant, server)
            yield server
        finally:
            process.kill()


def raw_client(session, node, scenario):
    copy_into(session, *(module.__path__[0] for module in (h2, hpack, hyperframe)), HERE / "http2_client.py")
    return json.loads(session.sh(f"python3 http2_client.py {node.authority} {scenario}"))


def test_each_stream_is_checked_swapped_and_redacted(owner, api, node):
    add_credential(owner, node, hosts=[node.authority, api.authority])
    session = owner.session(credentials=["key"])
    shown = f"Bearer {session.sh('echo $API_KEY').strip()}"

    assert session.sh(f"{CURL} --http2 {VERSION} {api.url}") == "ok 1.1"
    assert api.authorizations() == [BEARER]
    assert session.sh(f"{CURL} --http1.1 {VERSION} {node.url}") == "ok 1.1"
    assert session.sh(f"{CURL} --http2 --compressed {VERSION} {node.url}/zipped") == f"<{shown}> 2"
    echoed = session.sh(f"{CURL} --http2 -D - {node.url}/echo")
    assert all(each in echoed for each in (f"x-echo: {shown}", f"<{shown}>", f"x-last: {shown}"))
    assert "is withheld" in session.sh(f"{CURL} {node.url}/brotli")
    assert session.sh(f"{CURL} -o /dev/null {node.url}/cut || echo failed") == "failed"
    both_ways = f"{CURL} {node.url}/zeros/10 | {CURL} -T - {node.url}/digest"
    assert session.sh(both_ways) == hashlib.sha256(bytes(10 * 2**20)).hexdigest()

    assert raw_client(session, node, "bad_heads") == {
        "authority": "host_mismatch",
        **dict.fromkeys(["scheme", "whole URL", "space", "length"], "bad_request"),
        "trace": "echo_method",
        "afterwards": "200",
        "ping": "pong",
        "host": "PROTOCOL_ERROR",
        "large": "ENHANCE_YOUR_CALM",
    }
    assert {head["authorization"] for head in node.heads()} == {BEARER}
    assert "refused" not in str(node.heads())


@pytest.mark.soak
@pytest.mark.parametrize(
    ("scenario", "outcome"),
    [("too_many_streams", ["too_many_streams", "200"]), ("resets", [2000, "too_many_streams"])],
)
def test_a_session_has_limits_on_streams_and_resets(owner, node, scenario, outcome):
    add_credential(owner, node)
    assert raw_client(owner.session(credentials=["key"]), node, scenario) == outcome
