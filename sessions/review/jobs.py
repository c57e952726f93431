"""Making and cancelling jobs: steps that one fresh session runs before it publishes and ends."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from sessions.core import access, audit, slots, validation
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import Invalid, Refusal, Unavailable
from sessions.core.idempotency import Once, without_key
from sessions.egress import egress_rules, grants
from sessions.lifecycle import managing, operations
from sessions.models import Command, Job, Publication, Session, Tenant
from sessions.review import job_steps, publications
from sessions.work import commands, programs

MAX_STEPS = 50
DEFAULT_SECONDS = 3600
POLL_SECONDS = 0.1
# How soon a wait for a step or an import sees a deadline, a cancel or a suspension.
RECHECK_SECONDS = 1.0

_COMMAND_FIELDS = ("command", "argv", "cwd", "env", "user", "stdin", "timeout_seconds")


def jobs_for(actor: Actor) -> QuerySet[Job]:
    visible = Job.objects.filter(session__in=access.sessions_for(actor), builds_template=False)
    return visible.select_related("session__tenant", "session__owner", "publication")


def job_for(actor: Actor, job_id: str | uuid.UUID, *, need: Can = Can.WATCH) -> Job:
    if (job := jobs_for(actor).filter(pk=access.parse_id(job_id, "job")).first()) is None:
        raise access.out_of_reach(actor, "job")
    access.session_for(actor, job.session_id, need=need)
    return job


def create_job(
    tenant: Tenant,
    *,
    actor: Actor,
    steps: list[dict[str, Any]],
    once: Once | None = None,
    wait_seconds: float = operations.WAIT_SECONDS,
    **fields: Any,
) -> Job:
    """It takes the arguments of `prepare_job`."""
    if not 0 < len(steps) <= MAX_STEPS:
        raise Invalid("steps", f"A job has 1 to {MAX_STEPS} steps.")
    job = (once or without_key(actor)).make(Job, prepare_job(tenant, actor=actor, steps=steps, **fields))[0]
    job = wait_for(job, wait_seconds)
    if not job.begun:
        operations.settle(job.session, 0)
    return job


def prepare_job(
    tenant: Tenant,
    *,
    actor: Actor,
    steps: list[dict[str, Any]],
    timeout_seconds: int = DEFAULT_SECONDS,
    builds_template: bool = False,
    **session_fields: Any,
) -> Callable[[], Job]:
    """Returns the part that must run in a transaction.

    A step is a command's fields, with `name`, and `egress` and `credentials` in place of the job's.
    """
    usual = {
        "egress": session_fields.pop("egress", None),
        "credentials": session_fields.pop("credentials", []),
    }
    session_fields.setdefault("priority", Session.Priority.BATCH)
    make_session = managing.prepare_session(tenant, actor=actor, egress=[], **session_fields)

    def create() -> Job:
        deadline = timezone.now() + timedelta(seconds=validation.seconds("timeout_seconds", timeout_seconds))
        job = Job.objects.create(session=make_session(), deadline=deadline, builds_template=builds_template)
        for index, step in enumerate(steps):
            try:
                job.steps.create(number=index + 1, **_checked_step(job.session, usual | step, actor))
            except Invalid as refusal:
                inherited = refusal.field in usual and refusal.field not in step
                refusal.field = refusal.field if inherited else f"steps.{index}.{refusal.field}"
                raise
        audit.record("job_created", job.session, actor=actor, job=str(job.id), steps=len(steps))
        return job

    return create


def _checked_step(session: Session, step: dict[str, Any], actor: Actor) -> dict[str, Any]:
    run = {name: step[name] for name in _COMMAND_FIELDS if name in step}
    request = commands.Request.checked(**run)
    programs.require_allowed_user(session, request.program.user)
    if background := step.get("background", False):
        validation.argument("command", request.script)
    with transaction.atomic():
        # Tried now and taken back, so that a wrong name fails the request and not the last step.
        grants.set_grants(session, step["credentials"], actor=actor)
        transaction.set_rollback(True)
    return {
        "name": validation.name(step.get("name", "")),
        "summary": programs.summary_of(request.script),
        "run": run,
        "background": background,
        "egress": egress_rules.narrowed(session.tenant, step["egress"]),
        "credentials": step["credentials"],
    }


def wait_for(job: Job, seconds: float) -> Job:
    """Drives it meanwhile, so that a short job is not paced by the worker's beat."""
    deadline = time.monotonic() + seconds
    while job.state in Job.UNFINISHED and time.monotonic() < deadline and not slots.client_gone():
        if job.session.state in (Session.State.QUEUED, Session.State.STARTING):
            operations.settle(job.session, left := deadline - time.monotonic(), queue_seconds=left)
        job = job_steps.advance(job.pk)
        if job.state in Job.UNFINISHED:
            _wait_for_progress(job, min(RECHECK_SECONDS, max(0.0, deadline - time.monotonic())))
    return job


def _wait_for_progress(job: Job, seconds: float) -> None:
    if job.publication and job.publication.state == Publication.State.IMPORTING:
        publications.wait_for(job.publication, seconds)
        return
    began = time.monotonic()
    if command := job.session.commands.filter(step__number=job.begun, state__in=Command.UNFINISHED).first():
        with suppress(Refusal):
            if commands.view_command(command, wait_seconds=seconds).command.state not in Command.UNFINISHED:
                return
    slots.pause(max(0.0, began + POLL_SECONDS - time.monotonic()))


def cancel_job(job: Job, *, actor: Actor, wait_seconds: float = operations.WAIT_SECONDS) -> Job:
    """Its sandbox is killed and its lease withdrawn, and it publishes nothing."""
    job_steps.finish(job, Job.State.CANCELLED, "requested", actor=actor)
    operations.settle(job.session, wait_seconds)
    return job


def view_steps(job: Job) -> list[dict[str, Any]]:
    """Each step with its outcome and its output so far."""
    views = []
    for step in job.steps.select_related("command"):
        view = {
            name: getattr(step, name) for name in ("number", "name", "egress", "credentials", "background")
        }
        output: Any = step
        if step.command and job.state in Job.UNFINISHED and (step.number == job.begun or step.background):
            with suppress(Unavailable):
                output = commands.view_command(step.command)
        unrun = Command(state="pending" if job.state in Job.UNFINISHED else "skipped")
        view |= {
            name: getattr(step.command or unrun, name)
            for name in ("state", "exit_code", "duration_ms", "denied_hosts", "notices", "stdout_bytes")
        }
        view |= {name: getattr(output, name) for name in ("stdout", "stderr", "truncated")}
        views.append(view | {"command": step.summary})
    return views
