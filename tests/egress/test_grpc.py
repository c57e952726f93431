"""grpcio in a real sandbox, against grpcio on loopback."""

import json
from pathlib import Path

import grpc
import pytest
import trustme
import typing_extensions

from tests.client import eventually
from tests.egress.grpc_server import GrpcServer
from tests.egress.modules import copy_into
from tests.egress.support import add_credential, denials
from tests.servers import Server

# gRPC writes the percent sign as %25 in a status's message.
SECRET = "real%secret-0123456789"
CLIENT = "python3 grpc_client.py"


def with_grpcio(owner):
    session = owner.session(credentials=["key"])
    copy_into(session, grpc.__path__[0], typing_extensions.__file__, Path(__file__).parent / "grpc_client.py")
    return session


def run(session, scenario, server):
    return json.loads(session.sh(f"{CLIENT} {scenario} {server.url}"))


def test_calls_of_every_kind_carry_the_secret_and_never_show_it(stack, owner):
    with GrpcServer() as server:
        stack.allow(owner.tenant, server)
        add_credential(owner, server, secret=SECRET)
        session = with_grpcio(owner)
        placeholder = session.sh("echo $API_KEY").strip()
        seen = run(session, "story", server)

        assert seen["kinds"] == {
            "two_way": ["one", "", "three"],
            "large": True,
            "uploaded": 3_000_000,
            "downloaded": ["0", "1", "2"],
            "zipped": "plain " * 100,
            "missing": "UNIMPLEMENTED",
            "at_once": list(range(30)),
        }
        assert set(server.keys) == {f"Bearer {SECRET}"}
        assert server.cancelled.wait(10)
        assert 0 < server.sent < 64 * 2**20

        same_length = f"<Bearer {placeholder[: len(SECRET)].ljust(len(SECRET), '*')}>"
        code, detail = seen["echoes"].pop("zipped")
        assert code == "INTERNAL"
        assert "compressed gRPC message" in detail
        assert seen["echoes"] == {
            "message": same_length,
            "binary": same_length,
            "head": f"Bearer {placeholder}",
            "trailer": f"Bearer {placeholder}",
            "status": ["UNAUTHENTICATED", f"<Bearer {placeholder}>"],
        }

        waiting = session.start(f"{CLIENT} revocation {server.url}")
        eventually(lambda: "ready" in session.ok("GET", f"/commands/{waiting['id']}")["stderr"])
        session.ok("PATCH", "", credentials=[])
        (code, detail), other = json.loads(session.wait(waiting)["stdout"])
        assert (code, other) == ("PERMISSION_DENIED", "still here")
        assert "withdrawn" in detail


@pytest.mark.soak
def test_denials_plain_grpc_and_a_graceful_shutdown(stack, owner):
    with (
        GrpcServer() as server,
        GrpcServer(tls=False) as plain,
        GrpcServer(ca=trustme.CA()) as untrusted,
        Server() as old,
    ):
        servers = [server, plain, untrusted, old]
        for each in servers:
            stack.allow(owner.tenant, each)
        add_credential(owner, server, secret=SECRET, hosts=[each.url for each in servers])
        session = with_grpcio(owner)

        assert run(session, "denied", plain) is None
        assert plain.keys == [f"Bearer {SECRET}"]
        assert run(session, "denied", old) == [
            "UNAVAILABLE",
            f"Stockade: {old.authority} does not speak HTTP/2.",
        ]
        assert "cannot be trusted" in run(session, "denied", untrusted)[1]
        assert run(session, "shutdown", server) == "last"

        owner.ok("PATCH", f"/credentials/key?tenant={owner.tenant}", paths=["/t/Other"])
        code, detail = run(session, "denied", plain)
        assert code == "PERMISSION_DENIED"
        assert "/t/Other" in detail
        assert len(plain.keys) == 1
        eventually(lambda: (plain.host, "not_permitted") in denials(owner))
