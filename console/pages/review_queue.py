"""The review order of artifacts, and parsing the selection that a form submits."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from django.db.models import Case, Count, Max, Q, QuerySet, When, Window
from django.http import QueryDict

from sessions.core.actors import Actor
from sessions.core.errors import Conflict
from sessions.models import Artifact, Publication, Tenant
from sessions.review import artifacts

# Each row is a form field, and Django refuses a form of more than 1,000.
ROWS_PER_PAGE = 250

_CLEAN = Q(findings=[])
_FLAGGED = Case(When(_CLEAN, then=0), default=1)

Selection = list[tuple[str, str]]


@dataclass(frozen=True)
class Batch:
    """One form field that selects a publication's pending artifacts across all pages."""

    scope: str
    count: int
    value: str


@dataclass(frozen=True)
class Group:
    publication: Publication
    rows: list[Artifact]
    pending: int
    flagged: int
    may_review: bool
    may_approve: bool
    batches: list[Batch]


def pending_in(actor: Actor, tenant: Tenant) -> QuerySet[Artifact]:
    return artifacts.artifacts_for(actor).filter(session__tenant=tenant, state=Artifact.State.PENDING)


def in_review_order(rows: QuerySet[Artifact]) -> QuerySet[Artifact]:
    """Publications with findings first, then the oldest. Within each, findings first."""
    return rows.alias(
        flagged=_FLAGGED, any_flagged=Window(Max(_FLAGGED), partition_by="publication_id")
    ).order_by("-any_flagged", "publication__created_at", "publication_id", "-flagged", "path")


def count_pending(rows: QuerySet[Artifact]) -> dict[str, int]:
    pending = rows.filter(state=Artifact.State.PENDING)
    return pending.aggregate(pending=Count("pk"), flagged=Count("pk", filter=~_CLEAN))


def groups_of(actor: Actor, ordered: QuerySet[Artifact]) -> list[Group]:
    return [_group(actor, list(same)) for _, same in groupby(ordered, lambda row: row.publication_id)]


def _group(actor: Actor, rows: list[Artifact]) -> Group:
    publication, session = rows[0].publication, rows[0].session
    publication.session = session
    counts, may_review = count_pending(publication.artifacts.all()), artifacts.may_review(actor, session)
    batches = []
    if may_review and counts["pending"] > sum(row.state == Artifact.State.PENDING for row in rows):
        for scope in ("clean", "all") if counts["flagged"] else ("all",):
            if count := counts["pending"] - (counts["flagged"] if scope == "clean" else 0):
                digest = _digest(_pending_of(publication, scope))
                batches.append(Batch(scope, count, f"{publication.id}:{scope}:{digest}"))
    may_approve = artifacts.may_approve(actor, session)
    return Group(publication, rows, counts["pending"], counts["flagged"], may_review, may_approve, batches)


def _pending_of(publication: Publication, scope: str) -> Iterator[tuple[str, str]]:
    rows = publication.artifacts.filter(_CLEAN if scope == "clean" else Q(), state=Artifact.State.PENDING)
    return ((str(pk), sha256) for pk, sha256 in rows.order_by("path").values_list("pk", "sha256").iterator())


def _digest(chosen: Iterable[tuple[str, str]]) -> str:
    digest = hashlib.sha256()
    for pk, sha256 in chosen:
        digest.update((pk + sha256).encode())
    return digest.hexdigest()


def parse_selection(form: QueryDict, actor: Actor) -> Selection:
    """An `artifact` is id:sha256. A `batch` carries a digest of the artifacts that it covered when shown."""
    chosen = [value.partition(":")[::2] for value in form.getlist("artifact")]
    for value in form.getlist("batch"):
        publication_id, scope, digest = [*value.split(":"), "", ""][:3]
        batch = list(_pending_of(artifacts.publication_for(actor, publication_id), scope))
        if _digest(batch) != digest:
            raise Conflict(
                "already_decided", "The publication has changed since it was shown. Nothing was decided."
            )
        chosen += batch
    return list(dict.fromkeys(chosen))


@dataclass(frozen=True)
class Position:
    number: int
    count: int
    previous: str | None
    following: str | None


def position_of(actor: Actor, artifact: Artifact) -> Position:
    """The artifact's position and neighbours. The queue wraps around, so skipped ones come up again."""
    queue = in_review_order(pending_in(actor, artifact.session.tenant)).values_list("pk", flat=True)
    first = last = previous = following = None
    number = count = 0
    for count, key in enumerate(map(str, queue.iterator()), 1):
        if key == str(artifact.pk):
            number, previous = count, last
        elif number and not following:
            following = key
        first, last = first or key, key
    if not number:
        return Position(0, count, None, first)
    if count == 1:
        return Position(1, 1, None, None)
    return Position(number, count, previous or last, following or first)
