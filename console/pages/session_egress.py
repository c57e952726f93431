"""The credentials and denied connections shown on a session's page."""

from datetime import timedelta
from typing import Any

from django.utils import timezone

from console.pages.denials import denial_rows
from sessions.core.actors import Actor
from sessions.egress import egress_rules, grants
from sessions.models import Session

DENIALS_SHOWN_FOR = timedelta(minutes=10)
DENIALS_SHOWN = 2


def egress_summary(actor: Actor, session: Session) -> dict[str, Any]:
    held, withdrawn = [], []
    for grant in session.grants.select_related("credential").order_by("name"):
        if credential := grants.usable(grant, session):
            held.append(credential)
        else:
            withdrawn.append(grant)
    woke_without = (session.last_resume or {}).get("revoked", [])
    recent = egress_rules.denials_for(actor).filter(
        session=session, last_at__gte=timezone.now() - DENIALS_SHOWN_FOR
    )
    refused = [
        one
        for one in denial_rows(actor, session.tenant, list(recent.order_by("-last_at")))
        if not (one.now_allowed or one.allowed_once)
    ]
    return {
        "held": held,
        "withdrawn": withdrawn,
        "just_withdrawn": [grant for grant in withdrawn if not grant.told],
        "woke_without": [grant for grant in withdrawn if grant.told and grant.name in woke_without],
        "failing": [credential for credential in held if credential.renewal_error],
        "refused": refused[:DENIALS_SHOWN],
        "more_refused": len(refused[DENIALS_SHOWN:]),
    }
