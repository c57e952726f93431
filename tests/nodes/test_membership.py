"""Adding nodes, by hand and from a pool."""

import pytest

from tests.client import eventually, refusal
from tests.scale.spread import make_keys
from tests.stack import free_port

pytestmark = pytest.mark.soak


def test_a_node_is_added_once_and_may_change_its_address(new_fleet):
    with new_fleet(names=["a"]) as fleet:
        a, operator = fleet.nodes["a"], fleet.operator
        session = fleet.member(fleet.tenant()).session()
        a.listen_at(second := ("127.0.0.1", free_port()))
        url = f"tls://127.0.0.1:{second[1]}"
        for name, address, expected in [
            ("a", a.node_url, (409, "node_exists")),
            ("a", url, (409, "node_exists")),
            ("b", url, (422, "invalid")),
            ("b", f"tls://127.0.0.1:{free_port()}", (503, "node_unavailable")),
            # Its certificate is for the address alone.
            ("a", f"tls://a.example.com:{second[1]}", (503, "node_unavailable")),
        ]:
            assert refusal(operator.post("/nodes", json={"name": name, "url": address})) == expected
        a.from_console.close()
        assert operator.ok("POST", "/nodes", name="a", url=url)["url"] == url
        eventually(lambda: session.request("POST", "/commands", json={"command": "true"}).is_success)
        assert [node["name"] for node in operator.ok("GET", "/nodes")["items"]] == ["a"]


def test_a_pools_nodes_are_found_and_followed_when_they_swap_addresses(new_fleet, tmp_path):
    port, listing = free_port(), tmp_path / "pool"
    fleet = new_fleet(names=[], NODE_POOL=f"tls://pool.example.com:{port}")
    listing.write_text("")
    fleet.env["TEST_POOL_FILE"] = str(listing)
    with fleet:
        certificates = make_keys(fleet.keys, "pool.example.com", "--add") / "nodes/pool.example.com"
        machines = [fleet.machine(name, NODE_CERTS=certificates) for name in ("pod-0", "pod-1")]
        for machine in machines:
            machine.start()

        def give_addresses(*hosts):
            relays = [each.listen_at((host, port)) for each, host in zip(machines, hosts, strict=True)]
            listing.write_text(" ".join(hosts))
            wanted = [f"tls://{host}:{port}" for host in hosts]
            eventually(
                lambda: [node["url"] for node in fleet.operator.ok("GET", "/nodes")["items"]] == wanted
            )
            return relays

        relays = give_addresses("127.0.0.2", "127.0.0.3")
        eventually(fleet._healthy)
        session = fleet.member(fleet.tenant()).session()
        session.sh("sleep 600 > /dev/null 2>&1 & echo $! > pid")
        for relay in relays:
            relay.close()
        give_addresses("127.0.0.3", "127.0.0.2")
        eventually(lambda: session.request("POST", "/commands", json={"command": "true"}).is_success)
        session.sh("kill -0 $(cat pid)")
        assert session.get()["generation"] == 1


def test_one_machine_with_a_bucket_has_a_lease_and_suspends_its_sessions_as_it_stops(new_stack, object_store):
    with new_stack(STORAGE_URL=object_store.url("one-machine"), LEASE_SECONDS=12) as stack:
        session = stack.operator.session()
        first = eventually(lambda: (node := stack.operator.ok("GET", "/nodes/local"))["disk_id"] and node)
        eventually(lambda: stack.operator.ok("GET", "/nodes/local")["lease_until"] > first["lease_until"])
        session.sh("x=kept", shell="main")
        stack.stop()
        stack.start()
        assert (session.get()["state"], session.get()["reason"]) == ("suspended", "shutdown")
        assert session.sh("echo $x", shell="main") == "kept"
