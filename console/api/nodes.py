"""The nodes that run sandboxes."""

from datetime import datetime
from typing import Any, Literal

from ninja import Router, Schema, Status
from pydantic import Field

from console.api.capacity import CapacityLimits
from console.api.conventions import Body, Page, Request
from sessions.capacity import host_capacity
from sessions.lifecycle import draining, holdings
from sessions.models import Node
from sessions.nodes import cordons, managing

router = Router(tags=["Nodes"])


class NewNode(Body):
    name: str = Field(description="Its STOCKADE_NODE_NAME.")
    url: str = Field(description="Such as `tls://node.example.com:7443`.")


class Remaining(Schema):
    kind: Literal["session", "checkpoint", "publication", "image"]
    id: str
    session: str | None
    detail: str = Field(description="Why it is still there, and what to do.")


class NodeOut(Schema):
    name: str
    url: str | None = Field(description="Null for the node that the settings name.")
    state: Literal["ready", "cordoned", "draining", "drained", "lost"]
    answers: bool = Field(description="As last seen. One that does not is given no sessions.")
    leaving: bool = Field(description="It has asked to be drained, until it next starts.")
    remaining: list[Remaining] = Field(
        description="While draining or lost: up to 100 things that only it has."
    )
    disk_id: str = Field(description="Identifies its data folder. Empty without a bucket.")
    lease_until: datetime | None = Field(description="Null without a bucket, where a node is never lost.")
    lost_at: datetime | None
    classes: dict[str, str] = Field(description='For each runtime class, why it cannot run there, or `""`.')
    builds: dict[str, list[str]] = Field(description="Each driver's digests, with the current one first.")
    cpu_features: list[str]
    limits: CapacityLimits
    used: CapacityLimits = Field(description="What its sessions are charged, with each runtime's overhead.")
    host_cores: int
    host_memory_mb: int
    disk_mb: int
    disk_free_mb: int


def describe(nodes: list[Node]) -> list[dict[str, Any]]:
    return [
        vars(node)
        | {
            "limits": limits,
            "used": used,
            "url": node.url or None,
            "state": node.shown_state,
            "leaving": bool(node.state_after_restart),
            "remaining": holdings.listed(node) if node.shown_state in ("draining", "lost") else [],
            "host_cores": node.cores,
            "host_memory_mb": node.memory_mb,
        }
        for node, limits, used in host_capacity.nodes_with_use(nodes)
    ]


@router.get("/nodes", response=Page[NodeOut])
def list_nodes(request: Request) -> dict[str, Any]:
    """Operator only. The figures are those last seen."""
    return {"items": describe(list(managing.nodes_for(request.auth))), "next": None}


@router.post("/nodes", response={201: NodeOut})
def add_node(request: Request, body: NewNode) -> Status[dict[str, Any]]:
    """Operator only. It must be running, and the installation must have a bucket."""
    return Status(201, describe([managing.add_node(body.name, body.url, actor=request.auth)])[0])


@router.get("/nodes/{node_name}", response=NodeOut)
def get_node(request: Request, node_name: str) -> dict[str, Any]:
    """Operator only."""
    return describe([managing.node_for(request.auth, node_name)])[0]


@router.post("/nodes/{node_name}/cordon", response=NodeOut)
def cordon_node(request: Request, node_name: str) -> dict[str, Any]:
    """Operator only. It keeps its sessions, and is given no more."""
    cordons.cordon(node := managing.node_for(request.auth, node_name), actor=request.auth)
    return describe([node])[0]


@router.post("/nodes/{node_name}/drain", response=NodeOut)
def drain_node(request: Request, node_name: str) -> dict[str, Any]:
    """Operator only. Its sessions move with their memory. It answers at once, so poll for `drained`."""
    draining.drain_node(node := managing.node_for(request.auth, node_name), actor=request.auth)
    return describe([node])[0]


@router.post("/nodes/{node_name}/uncordon", response=NodeOut)
def uncordon_node(request: Request, node_name: str) -> dict[str, Any]:
    """Operator only. It also ends a drain."""
    cordons.uncordon(node := managing.node_for(request.auth, node_name), actor=request.auth)
    return describe([node])[0]


@router.delete("/nodes/{node_name}", response={204: None})
def remove_node(request: Request, node_name: str, force: bool = False) -> Status[None]:
    """Operator only. Refused while it has an only copy. For a lost node, `force` gives those up."""
    draining.remove_node(managing.node_for(request.auth, node_name), actor=request.auth, force=force)
    return Status(204, None)
