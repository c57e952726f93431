"""Deletes what goes with another change, such as a removed member's tokens, with an event for each.

The caller checks access, holds the transaction and announces the change of authority.
"""

from django.db.models import QuerySet

from sessions.core import audit
from sessions.core.actors import Actor
from sessions.models import Credential, Invitation, Share, Token


def revoke_tokens(tokens: QuerySet[Token], *, actor: Actor) -> None:
    for token in tokens.select_related("user", "member__tenant"):
        tenant, holder = token.member.tenant if token.member else None, token.user.name
        audit.record(
            "token_revoked", tenant, actor=actor, token=str(token.id), username=holder, name=token.name
        )
    tokens.delete()


def revoke_credentials(credentials: QuerySet[Credential], *, actor: Actor) -> None:
    for each in credentials.select_related("tenant", "owner"):
        audit.record(
            "credential_revoked", each.tenant, actor=actor, credential=each.name, owner=each.owner.name
        )
    credentials.delete()


def revoke_invitations(invitations: QuerySet[Invitation], *, actor: Actor) -> None:
    for each in invitations.select_related("tenant"):
        audit.record("invitation_revoked", each.tenant, actor=actor, invitation=str(each.id))
    invitations.delete()


def remove_shares(shares: QuerySet[Share], *, actor: Actor) -> None:
    for share in shares.select_related("content_object", "user"):
        audit.record("share_removed", share.content_object, actor=actor, username=share.user.name)
    shares.delete()
