"""With no bucket there is nowhere to move a session to, and no node is ever lost."""

from tests.client import refusal


def test_a_node_with_no_bucket_is_neither_drained_nor_removed(stack, session):
    assert refusal(stack.operator.post("/nodes/local/drain")) == (409, "no_bucket")
    assert refusal(stack.operator.delete("/nodes/local")) == (409, "last_node")
    assert refusal(session.request("POST", "/recover")) == (409, "node_not_lost")
    assert "Without a bucket" in stack.cli("drain")
    assert stack.operator.ok("GET", "/nodes/local")["state"] == "ready"
    assert (session.sh("echo on"), session.get()["node_lost"]) == ("on", None)
