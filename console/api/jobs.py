"""Jobs: steps in a fresh session, which then publishes and ends."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from django.http import HttpResponseBase
from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.artifacts import PublicationOut, reply_with_publication
from console.api.commands import NoticeOut
from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, WaitSeconds, once, page_of
from console.api.sessions import NewSession
from console.common import revocation
from sessions.core.access import Can, tenant_for
from sessions.lifecycle import queue
from sessions.lifecycle.checkpoints import checkpoint_for
from sessions.models import Job, Session
from sessions.review import jobs

router = Router(tags=["Jobs"])

Reply = Status[Any] | HttpResponseBase


class NewStep(Body):
    name: str | None = None
    command: str | None = Field(None, description="Run by bash. Give this or `argv`.")
    argv: list[str] | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    user: Literal["user", "root"] = "user"
    stdin: str | None = None
    timeout_seconds: float | None = None
    egress: list[str] | None = Field(None, description="Overrides the job's. An empty list means no network.")
    credentials: list[str] | None = Field(None, description="Overrides the job's.")


class NewJob(NewSession):
    steps: list[NewStep]
    priority: Literal["interactive", "batch"] = "batch"
    timeout_seconds: int = Field(
        jobs.DEFAULT_SECONDS, description="For all of its steps, from the start of the first."
    )


class StepOut(Schema):
    number: int
    name: str
    command: str
    egress: list[str] | None
    credentials: list[str]
    state: str = Field(description="`pending`, `skipped`, or a command's state.")
    exit_code: int | None
    stdout: str
    stderr: str
    truncated: bool
    duration_ms: int | None
    denied_hosts: list[str]
    notices: list[NoticeOut]


class JobSummary(Schema):
    id: UUID
    session: UUID
    tenant: str
    owner: str
    name: str
    labels: dict[str, str]
    state: str = Field(description=", ".join(Job.State.values))
    reason: str | None
    reason_detail: str | None
    created_at: datetime
    queue_position: int | None = Field(description="While its session is queued.")
    deadline: datetime
    finished_at: datetime | None


class JobOut(JobSummary):
    steps: list[StepOut]
    publication: PublicationOut | None


def queue_places(found: list[Job]) -> list[queue.Place | None]:
    waiting = any(job.session.state == Session.State.QUEUED or job.session.awaits_thaw for job in found)
    places = queue.places() if waiting else {}
    return [places.get(job.session_id) for job in found]


def _summaries(found: list[Job]) -> list[dict[str, Any]]:
    return list(map(_summarise, found, queue_places(found)))


def _summarise(job: Job, place: queue.Place | None) -> dict[str, Any]:
    session = job.session
    ownership = {"session": session.id, "tenant": session.tenant.slug, "owner": session.owner.name}
    why: dict[str, Any] = {
        "reason": job.reason or None,
        "reason_detail": job.reason_detail or None,
        "queue_position": None,
    }
    if session.stranded and job.state in Job.UNFINISHED:
        why |= {"reason": "node_lost", "reason_detail": "Its node is lost. It goes on if the node returns."}
    elif place:
        why = {"reason": place.reason, "reason_detail": place.detail, "queue_position": place.position}
    return vars(job) | ownership | why | {"name": session.name, "labels": session.labels}


def _reply(request: Request, job: Job, status: int = 200) -> Reply:
    fields = _summaries([job])[0] | {"steps": jobs.view_steps(job), "publication": None}
    if job.publication is None:
        return Status(status, fields)

    def enclose(publication: PublicationOut) -> JobOut:
        return JobOut.model_validate(fields).model_copy(update={"publication": publication})

    return reply_with_publication(request, job.publication, enclose, status=status)


def _after_waiting(request: Request, job: Job, status: int = 200) -> Reply:
    """Check access again: a wait can last for minutes, and the caller may have lost access during it."""
    return _reply(request, jobs.job_for(revocation.identify(request)(), job.id), status)


@router.post("/jobs", response={201: JobOut}, openapi_extra=IDEMPOTENT)
def create_job(request: Request, body: NewJob, tenant: str | None = None) -> Reply:
    """The first step that does not exit with 0 fails the job, and nothing is published."""
    fields, key = body.model_dump(exclude_none=True), once(request, body)
    # A repeat must find its job even if the checkpoint has gone since.
    if fields.pop("checkpoint", None) is not None and not key.is_repeat():
        fields["checkpoint"] = checkpoint_for(request.auth, str(body.checkpoint), need=Can.CONTROL)
    job = jobs.create_job(tenant_for(request.auth, tenant), actor=request.auth, once=key, **fields)
    return _after_waiting(request, job, 201)


@router.get("/jobs", response=Page[JobSummary])
def list_jobs(request: Request, paging: Query[Paging], tenant: str | None = None) -> dict[str, Any]:
    """Newest first."""
    found = jobs.jobs_for(request.auth)
    if tenant:
        found = found.filter(session__tenant=tenant_for(request.auth, tenant))
    return page_of(found, paging, _summaries, order="-created_at")


@router.get("/jobs/{job_id}", response=JobOut)
def get_job(request: Request, job_id: str, wait_seconds: WaitSeconds = 0) -> Reply:
    return _after_waiting(request, jobs.wait_for(jobs.job_for(request.auth, job_id), wait_seconds))


@router.delete("/jobs/{job_id}", response=JobOut)
def cancel_job(request: Request, job_id: str, wait_seconds: WaitSeconds = 30) -> Reply:
    """Stops the job without publishing anything. A finished job is unchanged."""
    job = jobs.job_for(request.auth, job_id, need=Can.OWN)
    return _reply(request, jobs.cancel_job(job, actor=request.auth, wait_seconds=wait_seconds))
