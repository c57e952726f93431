"""Adding, replacing, sharing and deleting templates. sessions.review.template_builds runs their steps."""

import uuid
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from sessions.catalog import templates as catalog
from sessions.core import access, audit, locks, validation
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Invalid, NotFound, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.lifecycle import checkpoint_store, checkpoints, operations, transitions
from sessions.models import Checkpoint, Event, Job, Template, Tenant

State = Template.State

MAX_PER_MEMBER = 500


def _record(kind: str, template: Template, actor: Actor, **detail: Any) -> None:
    about = {"template": str(template.id), "name": template.name, "maker": template.maker.name}
    audit.record(kind, template.tenant, actor=actor, **about, **detail)


def _versions(template: Template) -> QuerySet[Template]:
    return Template.objects.filter(tenant=template.tenant, maker=template.maker, name=template.name)


def add_version(
    tenant: Tenant,
    name: str,
    *,
    actor: Actor,
    labels: dict[str, str] | None = None,
    replaces: str | None = None,
    template_id: uuid.UUID | None = None,
    **fields: Any,
) -> Template:
    """A template that is not yet ready. The caller holds the transaction."""
    assert actor.user
    access.lock_tenant(tenant)
    own = tenant.templates.filter(maker=actor.user)
    catalog.checked_name(name)
    if own.filter(name=name, state=State.BUILDING).exists():
        raise Conflict(
            "template_building", f"Your template {name} is being built. Wait, or cancel that build."
        )
    old = _to_replace(tenant, name, replaces, actor)
    for failed in own.filter(name=name, state=State.FAILED):
        _remove(failed, actor)
    if own.exclude(name=name).count() >= MAX_PER_MEMBER:
        raise TooMany(
            "too_many_templates", f"A member may have {MAX_PER_MEMBER} templates. Delete one first."
        )
    if template_id and Template.objects.filter(pk=template_id).exists():
        raise Conflict("template_exists", "That build has already been started.")
    template = tenant.templates.create(
        id=template_id or uuid.uuid4(),
        maker=actor.user,
        name=name,
        labels=validation.labels(labels or {}),
        replaces=old,
        **fields,
    )
    _record("template_created", template, actor)
    return template


def _to_replace(tenant: Tenant, name: str, chosen: str | None, actor: Actor) -> Template | None:
    old = catalog.serving(actor, tenant, chosen or name)
    if chosen and not (old and old.name == name):
        raise Invalid(
            "replaces", f"Give the id of a ready template called {name}. It may have been replaced."
        )
    if old:
        catalog.require_may_change(actor, old)
    return old


def create_from_checkpoint(
    checkpoint: Checkpoint, name: str, *, actor: Actor, once: Once | None = None, **fields: Any
) -> Template:
    """The actor must control the checkpoint's session. It also takes `labels` and `replaces`."""

    def create() -> Template:
        template = add_version(checkpoint.tenant, name, actor=actor, **fields)
        _make_ready(template, checkpoint, actor)
        return template

    return (once or without_key(actor)).make(Template, create)[0]


def _make_ready(template: Template, checkpoint: Checkpoint, actor: Actor) -> None:
    checkpoint_store.require_stored(checkpoint)
    replaced = Q(pk__in=_versions(template).filter(state=State.READY))
    # They may have stopped being a manager during the build.
    if template.replaces and catalog.may_change(Actor(template.maker), template.replaces):
        replaced |= Q(pk=template.replaces_id)
    for old in Template.objects.filter(replaced):
        _record("template_replaced", old, actor, was_shared=old.shared)
        _remove(old, actor)
    template.state, template.checkpoint, template.replaces = State.READY, checkpoint, None
    template.save(update_fields=["state", "checkpoint", "replaces"])
    _record("template_ready", template, actor)


def end_build(job: Job, checkpoint: Checkpoint | None, reason: str) -> None:
    """Part of the transaction that ends its job. With no checkpoint, it has failed."""
    template = Template.objects.get(job=job)
    if checkpoint:
        _make_ready(template, checkpoint, SYSTEM)
    else:
        Template.objects.filter(pk=template.pk).update(state=State.FAILED)
        _drop_unused_checkpoints(job)
        _record("template_failed", template, SYSTEM, reason=reason)


def why_files_only(found: list[Template]) -> list[str | None]:
    """For each, why a session that started from it now would get no memory."""
    reasons = checkpoints.files_only_reasons([each.checkpoint for each in found if each.checkpoint])
    return [reasons.get(each.checkpoint_id) if each.checkpoint_id else None for each in found]


def _current(template: Template) -> Template:
    access.lock_tenant(template.tenant)
    if found := Template.objects.filter(pk=template.pk).first():
        return found
    raise NotFound("not_found", "The template has been replaced or deleted.")


@transaction.atomic
def share_template(template: Template, shared: bool, *, actor: Actor, by_name: bool = False) -> Template:
    """For this version alone. With `by_name`, the actor did not say which version they mean."""
    access.require_manager(actor, template.tenant)
    template = _current(template)
    if shared == template.shared:
        return template
    if shared:
        _require_shareable(template, actor, by_name)
    template.shared = shared
    template.save(update_fields=["shared"])
    _record("template_shared" if shared else "template_unshared", template, actor)
    return template


def _require_shareable(template: Template, actor: Actor, by_name: bool) -> None:
    if template.state != State.READY:
        raise Conflict(
            "template_not_ready", f"Only a ready template can be shared, and this is {template.state}."
        )
    if other := template.tenant.templates.filter(name=template.name, shared=True).first():
        raise Conflict(
            "template_name_taken",
            f"A template called {other}, made by {other.maker.name}, is shared. Stop sharing it first.",
        )
    made = Event.objects.filter(tenant=template.tenant, kind="template_ready", detail__name=template.name)
    # Or its maker could swap it between the manager's look and this call.
    if by_name and template.maker != actor.user and made.count() > 1:
        raise Conflict(
            "template_id_required",
            f"There has been more than one template called {template}. "
            "Share the version that you checked, by giving its id in place of the name.",
        )


def delete_template(template: Template, *, actor: Actor, all_versions: bool = False) -> None:
    """It cancels a build. Sessions that began from the template are not affected."""
    catalog.require_may_change(actor, template)
    with transaction.atomic():
        current = _current(template)
        doomed = list(_versions(current)) if all_versions else [current]
        for each in doomed:
            _record("template_deleted", each, actor)
            _remove(each, actor)
    for each in doomed:
        if each.job:
            operations.settle(each.job.session, operations.WAIT_SECONDS)
    checkpoint_store.erase_unneeded(Checkpoint.objects.filter(pk__in=[each.checkpoint_id for each in doomed]))


def _remove(template: Template, actor: Actor) -> None:
    Template.objects.filter(pk=template.pk).delete()
    if template.checkpoint and template.checkpoint.kind not in Checkpoint.LISTED:
        checkpoint_store.hide(Checkpoint.objects.filter(pk=template.checkpoint.pk), actor=actor)
    if job := template.job:
        cancelled = {"state": Job.State.CANCELLED, "reason": "requested", "finished_at": timezone.now()}
        if job.state in Job.UNFINISHED:
            locks.hold(locks.session(job.session_id))
        if Job.objects.filter(pk=job.pk, state__in=Job.UNFINISHED).update(**cancelled):
            audit.record("job_cancelled", job.session, actor=actor, job=str(job.id), reason="requested")
            transitions.order_end(job.session, actor=actor, reason="job_cancelled")
        job.steps.all().delete()
        _drop_unused_checkpoints(job)


def _drop_unused_checkpoints(job: Job) -> None:
    """A build may end after its checkpoint was taken, and before a template has that."""
    checkpoint_store.hide(job.session.checkpoints.filter(kind=Checkpoint.Kind.TEMPLATE), actor=SYSTEM)
