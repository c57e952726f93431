"""Whether a node is given sessions: the operator's choice, and the node's own wish to leave."""

from django.db import transaction

from sessions.core import access, audit, hooks, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict
from sessions.models import Node

State = Node.State

EMPTYING = (State.DRAINING, State.DRAINED)


def cordon(node: Node, *, actor: Actor) -> None:
    """Its sessions stay, and it is given no more. A drain goes on."""
    _choose(node, State.CORDONED, "node_cordoned", leaves=(State.READY,), actor=actor)


def drain(node: Node, *, actor: Actor) -> None:
    """The worker does the rest: see sessions.lifecycle.draining."""
    _choose(node, State.DRAINING, "node_draining", leaves=(State.READY, State.CORDONED), actor=actor)


def uncordon(node: Node, *, actor: Actor) -> None:
    """It ends a drain too. Sessions that have moved stay where they are."""
    _choose(node, State.READY, "node_uncordoned", leaves=(State.CORDONED, *EMPTYING), actor=actor)


def lock(node: Node) -> None:
    """Read its row again, and keep sessions from being placed until the transaction ends."""
    locks.hold(locks.ADMISSION)
    try:
        node.refresh_from_db()
    except Node.DoesNotExist:
        raise access.not_found("node") from None


@transaction.atomic
def _choose(node: Node, to: str, event: str, *, leaves: tuple[str, ...], actor: Actor) -> None:
    access.require_operator(actor)
    lock(node)
    if to == State.READY == node.state_after_restart:
        raise Conflict(
            "node_leaving",
            f"`stockade drain` was run on {node}. It accepts sessions again when it next starts.",
        )
    field = "state_after_restart" if node.state_after_restart else "state"
    if getattr(node, field) in leaves:
        set_state(node, event, actor=actor, **{field: to})


def follow_leaving(node: Node, *, leaving: bool) -> None:
    """Take in whether the node has asked to be drained. Its row must have been read before it was asked."""
    if leaving == bool(node.state_after_restart):
        return
    with transaction.atomic():
        lock(node)
        if leaving and not node.state_after_restart:
            state = node.state if node.state in EMPTYING else State.DRAINING
            set_state(node, "node_leaving", actor=SYSTEM, state=state, state_after_restart=node.state)
        elif node.state_after_restart and not leaving:
            state = node.state if node.state_after_restart in EMPTYING else node.state_after_restart
            set_state(node, "node_restarted", actor=SYSTEM, state=state, state_after_restart="")


def set_state(node: Node, event: str, *, actor: Actor, **changes: str) -> None:
    """In the transaction that has called `lock`."""
    vars(node).update(changes)
    node.save(update_fields=list(changes))
    audit.record(event, None, actor=actor, node=node.name, state=node.state)
    hooks.announce_room()
