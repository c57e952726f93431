"""The gateway's CA. A program keeps the one that it loaded, so every node must sign with the same."""

import logging

from django.db import transaction

from runtimes.gateway.certificates import fingerprint_of
from runtimes.protocol.shared import GetAuthority, SetAuthority
from sessions.core import audit, locks, sql, vault
from sessions.core.actors import SYSTEM
from sessions.core.errors import Conflict
from sessions.models import Checkpoint, GatewayAuthority, Session
from sessions.nodes.node import node_named

NODE_SECONDS = 10

log = logging.getLogger(__name__)


def ensure_on(node: str, its_own: str) -> None:
    """Raises unless the node, whose CA has the fingerprint `its_own`, now has the installation's."""
    if its_own != (_fingerprint() or _adopt(_first_node() or node)):
        _give_to(node)


def _fingerprint() -> str | None:
    rows = sql.rows("SELECT fingerprint FROM sandboxes_gatewayauthority")
    return rows[0][0] if rows else None


def _first_node() -> str | None:
    """The one that ran the installation's sessions before there was a bucket."""
    for kept in (
        Session.objects.filter(state__in=Session.UNENDED, generation__gt=0),
        Checkpoint.objects.filter(state=Checkpoint.State.READY),
    ):
        if oldest := kept.filter(node__lost_at=None).order_by("created_at").first():
            return oldest.node_id
    return None


def _adopt(node: str) -> str:
    pem = node_named(node).call(GetAuthority(), timeout=NODE_SECONDS)
    with transaction.atomic():
        locks.hold(locks.named("gateway authority"))
        if adopted := _fingerprint():
            return adopted
        row = GatewayAuthority(fingerprint=fingerprint_of(pem))
        row.sealed = vault.seal(row, {"pem": pem})
        row.save(force_insert=True)
        audit.record("gateway_ca_adopted", None, actor=SYSTEM, node=node, fingerprint=row.fingerprint)
    return row.fingerprint


def _give_to(node: str) -> None:
    try:
        with transaction.atomic():
            locks.hold(locks.VAULT)
            pem = vault.unseal(GatewayAuthority.objects.get())["pem"]
    except vault.Unreadable:
        detail = "The gateway's CA cannot be decrypted. Ask the operator to restore the key file."
        log.error("The node %s can start no session. %s", node, detail)
        raise Conflict("wrong_key", detail) from None
    told = node_named(node).call(SetAuthority(pem), timeout=NODE_SECONDS)
    with transaction.atomic():
        for session in Session.objects.filter(pk__in=told):
            audit.record("gateway_ca_changed", session, actor=SYSTEM, node=node)
