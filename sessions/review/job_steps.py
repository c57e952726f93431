"""Moving a job on. Each move names the state that it leaves, so any number of processes may try at once."""

import logging
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from django.db import connection, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from sessions.core import audit, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Refusal, TooMany, Unavailable
from sessions.core.idempotency import Once
from sessions.egress import leases, renewal
from sessions.lifecycle import checkpoints, managing, operations, templates, transitions
from sessions.models import Checkpoint, Command, Job, Publication, Session, Step, Template
from sessions.review import background_steps, publications
from sessions.work import commands

State = Job.State

log = logging.getLogger(__name__)
# A thread for each, or one sandbox that is slow to answer would hold up every tenant's jobs.
_movers = ThreadPoolExecutor(32, thread_name_prefix="job")
_under_way: set[uuid.UUID] = set()


def advance_all() -> None:
    ready = Job.objects.filter(state__in=Job.UNFINISHED).exclude(begun=0, session__state=Session.State.QUEUED)
    for job_id in set(ready.values_list("pk", flat=True)) - _under_way:
        _under_way.add(job_id)
        _movers.submit(_advance_in_thread, job_id)


def _advance_in_thread(job_id: uuid.UUID) -> None:
    try:
        advance(job_id)
    except Exception:
        log.exception("Job %s could not be advanced", job_id)
    finally:
        _under_way.discard(job_id)
        connection.close()


def _load(job_id: uuid.UUID) -> Job:
    return Job.objects.select_related("session__tenant", "session__owner", "publication").get(pk=job_id)


def advance(job_id: uuid.UUID) -> Job:
    """Do what can be done without waiting."""
    job = _load(job_id)
    try:
        while job.state in Job.UNFINISHED and _move(job):
            job = _load(job_id)
    except Unavailable:
        pass
    except Refusal as refusal:
        # A job that was suspended waits for capacity in the queue, and within its deadline.
        if refusal.code not in ("queue_full", "storage_quota", "session_busy"):
            finish(job, State.FAILED, refusal.code, refusal.detail)
    return _load(job_id)


def _unchanged(job: Job) -> QuerySet[Job]:
    return Job.objects.filter(
        pk=job.pk, state__in=Job.UNFINISHED, begun=job.begun, publication=job.publication
    )


def _move(job: Job) -> bool:
    """True if there may be more to do at once."""
    session = job.session
    if job.publication:
        return _await_publication(job, job.publication)
    if session.stranded:
        overdue = timezone.now() >= job.deadline
        return overdue and finish(job, State.FAILED, "node_lost", "Its node was still lost at its deadline.")
    if session.generation > 1 and session.events.filter(kind="session_recovered").exists():
        detail = (
            "Its session was recovered from an earlier state. That is kept, so that its files can be read."
        )
        return finish(job, State.FAILED, "node_lost", detail, keep_session=not job.builds_template)
    # The deadline of one that has yielded is put off when it comes back.
    if session.has_yielded or (session.state == Session.State.QUEUED and not job.begun):
        return False
    if not job.begun and session.state == Session.State.RUNNING:
        return _begin_next(job)
    if timezone.now() >= job.deadline and (job.begun or session.state not in Session.IN_TRANSIT):
        return finish(job, State.FAILED, "timed_out", "It ran past its deadline.")
    operations.refresh([session])
    operations.require_not_ended(session)
    running = []
    for each in _watched_steps(job):
        command = keep_output(each).command
        if command.state in Command.UNFINISHED:
            running.append(command)
        elif command.exit_code != 0:
            how = f"exited with {command.exit_code}" if command.exit_code else f"is {command.state}"
            return finish(job, State.FAILED, "step_failed", f"{each} {how}.")
        if each.number == job.begun and (each.background or command.state not in Command.UNFINISHED):
            return _begin_next(job)
    step = job.steps.filter(number=job.begun).first()
    if session.state in (Session.State.SUSPENDED, Session.State.QUARANTINED):
        if session.reason == "start_failed":
            return finish(job, State.FAILED, session.reason, session.reason_detail)
        # A job's session that someone suspended on purpose stays so.
        if session.reason != "requested":
            operations.resume_session(session, actor=SYSTEM, wait_seconds=0)
    elif session.state == Session.State.RUNNING and step is None:
        return _save_template(job, running) if job.begun else _begin_next(job)
    elif session.state == Session.State.RUNNING and step and not step.command:
        _run(job, step)
        return True
    return False


def _watched_steps(job: Job) -> list[Step]:
    """Those that may be running: the latest, and any in the background."""
    started = job.steps.filter(Q(number=job.begun) | Q(background=True), command__isnull=False)
    for step in (steps := list(started.select_related("command").defer("stdout", "stderr"))):
        assert step.command
        step.command.session = job.session
    return steps


@transaction.atomic
def _begin_next(job: Job) -> bool:
    """The step's authority commits with its number, so a late caller cannot put an earlier one back."""
    session, following = job.session, job.steps.filter(number=job.begun + 1).first()
    locks.hold(locks.tenant(session.tenant_id, shared=True), locks.session(session.pk))
    # Its time starts with its first step, or the end of a long queue would be timed out unrun.
    deadline = job.deadline if job.begun else job.deadline + (timezone.now() - job.created_at)
    begun = job.begun + bool(following or job.builds_template)
    if not _unchanged(job).update(state=State.RUNNING, begun=begun, deadline=deadline):
        return True
    authority = (
        {"egress": following.egress, "credentials": following.credentials}
        if following
        else {"egress": [], "credentials": []}
    )
    # Its steps name credentials, and must not get those of a new owner who did not write them.
    changed_hands = session.events.filter(kind="session_transferred").exists()
    managing.change_session(session, actor=SYSTEM if changed_hands else Actor(session.owner), **authority)
    if following is None and not job.builds_template:
        publication = publications.record_publication(session, actor=Actor(session.owner), note=session.name)
        Job.objects.filter(pk=job.pk).update(publication=publication)
    return True


def _run(job: Job, step: Step) -> None:
    session, owner = job.session, Actor(job.session.owner)
    renewal.renew_before_waking(session)
    # Confirmed, not just pushed: the step must not start under the lease of the one before.
    leases.issue(session)
    once = Once(owner, f"job {job.id} step {step.number}", "")
    run = background_steps.wrapped(step.run) if step.background else step.run
    view = commands.run_command(
        session, actor=owner, once=once, wait_seconds=0, leave_nothing=not step.background, **run
    )
    Step.objects.filter(pk=step.pk).update(command=view.command)


def keep_output(step: Step) -> commands.View:
    """The step's command as it now stands. Once that has ended, its output is copied to the step."""
    assert step.command
    view = commands.view_command(step.command)
    if view.command.state not in Command.UNFINISHED:
        _store_output(step, view)
    return view


def _store_output(step: Step, view: commands.View) -> None:
    if view.stdout or view.stderr:
        output = {"stdout": view.stdout, "stderr": view.stderr, "truncated": view.truncated}
        # What a finished job shows must not change.
        Step.objects.filter(pk=step.pk, job__state__in=Job.UNFINISHED).exclude(**output).update(**output)


def _save_template(job: Job, running: list[Command]) -> bool:
    for command in running:
        background_steps.detach(command)
    if running or not (template := Template.objects.filter(job=job).first()):
        return False
    owner = Actor(job.session.owner)
    once = Once(owner, f"job {job.id} checkpoint", "")
    try:
        checkpoint = checkpoints.take_checkpoint(
            job.session, actor=owner, memory=template.saves_memory, kind=Checkpoint.Kind.TEMPLATE, once=once
        )
    except TooMany as refusal:
        # Waiting for room would report a timeout, and hide the cause.
        return finish(job, State.FAILED, refusal.code, refusal.detail)
    if background_steps.were_lost(job):
        detail = "Its sandbox restarted, which ended the programs of its background steps."
        return finish(job, State.FAILED, "memory_lost", detail)
    return finish(job, State.SUCCEEDED, checkpoint=checkpoint)


def _await_publication(job: Job, publication: Publication) -> bool:
    if publication.state == Publication.State.DONE:
        return finish(job, State.SUCCEEDED)
    if publication.state == Publication.State.IMPORTING:
        return False
    detail = f"{publication.reason_detail} Its session is kept, so that its files can be published again."
    return finish(job, State.FAILED, "publication_failed", detail, keep_session=True)


def finish(
    job: Job,
    state: str,
    reason: str = "",
    detail: str = "",
    *,
    actor: Actor = SYSTEM,
    keep_session: bool = False,
    checkpoint: Checkpoint | None = None,
) -> bool:
    """End the job and, in the same transaction, order its session to end."""
    session = job.session
    for step in _watched_steps(job):
        assert step.command
        with suppress(Refusal):
            _store_output(step, commands.view_command(step.command))
    with transaction.atomic():
        locks.hold(locks.tenant(session.tenant_id, shared=not job.builds_template), locks.session(session.pk))
        # Too late to cancel: "publishes nothing" could no longer be kept.
        if Publication.objects.filter(job=job, state=Publication.State.DONE).exists():
            state, reason, detail = State.SUCCEEDED, "", ""
        changes = {"state": state, "reason": reason, "reason_detail": detail, "finished_at": timezone.now()}
        if Job.objects.filter(pk=job.pk, state__in=Job.UNFINISHED).update(**changes):
            audit.record(f"job_{state}", session, actor=actor, job=str(job.id), reason=reason)
            if job.builds_template:
                templates.end_build(job, checkpoint, reason)
            if not keep_session:
                transitions.order_end(session, actor=actor, reason=f"job_{state}")
    job.refresh_from_db(fields=[*changes, "publication"])
    operations.settle(session, 0)
    return False
