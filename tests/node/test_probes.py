import asyncio

from runtimes.node import probes
from runtimes.node.leases import Leases, clock
from tests.stack import free_port


def test_a_node_is_ready_only_while_it_has_its_lease(monkeypatch):
    monkeypatch.setenv(probes.SETTING, f"127.0.0.1:{(port := free_port())}")

    async def status_of(path):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"GET {path} HTTP/1.1\r\nHost: node\r\n\r\n".encode())
        reply = await reader.read()
        writer.close()
        return reply[9:12].decode()

    async def scenario():
        (server,) = await probes.serve(leases := Leases())
        async with server:
            paths = "/alive", "/ready", "/other", "/" + "long" * 1100
            assert [await status_of(path) for path in paths] == ["200", "503", "404", ""]
            leases.until = clock() + 600
            assert await status_of("/ready") == "200"

    asyncio.run(scenario())
