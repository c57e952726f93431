"""Rows that nearly every start or wake reads, by prepared queries."""

from uuid import UUID

from django.db.models import QuerySet

from sessions.core import prepared
from sessions.models import Node, RevokedDigest, RuntimeClass, Session, Tenant
from sessions.nodes import node


@prepared.query
def _nodes(name: str) -> QuerySet[Node]:
    return Node.objects.filter(name=name)


def host() -> Node:
    return next(iter(_nodes(node.LOCAL)), None) or Node.objects.get_or_create(name=node.LOCAL)[0]


@prepared.query
def tenant(tenant_id: int) -> QuerySet[Tenant]:
    return Tenant.objects.filter(pk=tenant_id)


@prepared.query
def session(session_id: UUID) -> QuerySet[Session]:
    return Session.objects.select_related("tenant", "owner").filter(pk=session_id)


@prepared.query
def runtime_classes() -> QuerySet[RuntimeClass]:
    return RuntimeClass.objects.order_by("name")


@prepared.query
def revoked_digests() -> QuerySet[RevokedDigest, str]:
    return RevokedDigest.objects.values_list("digest", flat=True)
