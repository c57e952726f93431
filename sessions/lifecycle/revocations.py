"""What has been withdrawn from a session that is not running, and what its users can do about it."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from uuid import UUID

from runtimes.guest.root_layer import PREVIOUS
from sessions import admission
from sessions.catalog import available
from sessions.core.errors import Forbidden, Refusal
from sessions.models import Session

_SUMMARIES = {
    "tenant_inactive": "Its tenant is deactivated.",
    "owner_inactive": "Its owner is deactivated.",
    "owner_removed": "Its owner was removed from the tenant.",
    "runtime_class_not_allowed": "Its tenant may no longer use its runtime class.",
    "image_revoked": "Its image was revoked.",
    "runtime_revoked": "Its runtime build was revoked.",
    "class_changed": "Its runtime class was changed.",
}


@dataclass(frozen=True)
class Revocation:
    code: str
    detail: str
    # Otherwise it restarts from its files when it is next used.
    blocks_resume: bool

    @property
    def summary(self) -> str:
        return _SUMMARIES[self.code]


def of(sessions: list[Session]) -> dict[UUID, Revocation]:
    """As things stand now, since a revocation can come or be undone long after a suspension."""
    asleep = [session for session in sessions if session.state in Session.ASLEEP]
    barred = admission.no_longer_admitted(tuple(Session.State), tuple(s.pk for s in asleep)) if asleep else ()
    refused = admission.refusals_among(Session.objects.filter(pk__in=barred)) if barred else {}
    found = {key: Revocation(each.code, each.detail, blocks_resume=True) for key, each in refused.items()}
    catalog = cache(available.current)
    for session in asleep:
        # With the node or the session's class down, nobody can say what a resume would do.
        with suppress(Refusal):
            admitted = session.pk in barred and session.pk not in refused
            if admitted and (revocation := _revocation(session, catalog())):
                found[session.pk] = revocation
    return found


def _revocation(session: Session, catalog: available.Catalog) -> Revocation | None:
    try:
        _, cause = admission.replace_revoked(session, catalog)
    except Forbidden as refusal:
        return Revocation(refusal.code, refusal.detail, blocks_resume=True)
    if cause is None:
        return None
    detail = "When it is next used, it restarts on the current one, and its processes end."
    if cause.reason == "image_revoked":
        detail += " /workspace, /home/user and /output are kept. Packages must be installed again."
        if session.driver.writable_root:
            detail += f" What else it wrote will be in /{PREVIOUS}."
    else:
        detail += " Its files are kept."
    return Revocation(cause.reason, f"{_SUMMARIES[cause.reason]} {detail}", blocks_resume=False)
