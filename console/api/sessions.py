"""Sessions: creating, reading, suspending and deleting them."""

from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from ninja import Query, Router, Status
from pydantic import BaseModel, Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, WaitSeconds, once, page_of
from sessions.content.inputs import upload_ids_of
from sessions.core.access import Can, session_for, sessions_for, tenant_for
from sessions.egress import grants
from sessions.lifecycle import managing, operations, quarantine, queue, recovery, resizing
from sessions.lifecycle.checkpoints import checkpoint_for
from sessions.models import Session

router = Router(tags=["Sessions"])


class AskedLimits(Body):
    cpus: float | None = None
    memory_mb: int | None = None
    disk_mb: int | None = Field(None, description="Covers all that the session writes, including /tmp.")
    processes: int | None = Field(None, description="Threads count too.")
    output_mb: int | None = Field(None, description="Stored output: half for commands, half for recordings.")
    gpus: int | None = Field(None, description="Only in a runtime class that `gives_gpus`.")


class SessionChanges(Body):
    """Null resets a field to its default."""

    name: str | None = None
    labels: dict[str, str] | None = None
    idle_seconds: int | None = Field(None, description="Suspend the session once it has been idle this long.")
    max_awake_seconds: int | None = Field(None, description="Suspend it this long after each resume.")
    expires_at: datetime | None = Field(None, description="When to delete the session and its files.")
    credentials: list[str] | None = Field(None, description="Names of your own or shared credentials.")
    egress: list[str] | None = Field(
        None, description="The only hosts that it may reach, within the tenant's rules."
    )


class SessionPatch(SessionChanges):
    """Null resets a field to its default."""

    limits: AskedLimits | None = Field(None, description="Those that are left out stay as they are.")
    env: dict[str, str] | None = Field(None, description="Replaces all its variables, for later commands.")
    allow_restart: bool = Field(False, description="End its processes, if the new limits need that.")


class Environment(BaseModel):
    env: dict[str, str]


class NewSession(SessionChanges):
    image: str | None = None
    runtime_class: str | None = None
    limits: AskedLimits | None = None
    env: dict[str, str] | None = Field(None, description="For every command and terminal. Not for secrets.")
    checkpoint: str | None = Field(None, description="Begin as a copy of this checkpoint, by its id.")
    template: str | None = Field(None, description="Begin from this template, by its name or its id.")
    inputs: list[str] | None = Field(None, description="IDs of uploads to provide under /input.")
    priority: Literal["interactive", "batch"] = Field("interactive", description="Priority in the queue.")
    wait_seconds: WaitSeconds = 30


class Wait(Body):
    wait_seconds: WaitSeconds = 30


class Suspension(Wait):
    force: bool = Field(
        False, description="End the processes that block a snapshot. Failing that, keep only the files."
    )
    memory: bool = Field(
        True, description="False keeps the files only, so the session restarts when next used."
    )


class Hold(Body):
    seconds: int = Field(description="How long to keep the session awake, from now. Zero ends the hold.")


class LimitsOut(BaseModel):
    cpus: float
    memory_mb: int
    disk_mb: int
    processes: int
    output_mb: int
    gpus: int = 0


class LastResume(BaseModel):
    memory: bool
    reason: str | None = Field(description="Why the memory was not restored.")
    detail: str | None
    duration_ms: int
    revoked: list[str] = Field(description="Credentials withdrawn since the previous resume.")


class RevocationOut(BaseModel):
    code: str = Field(description="Such as `image_revoked`, `owner_removed` or `tenant_inactive`.")
    detail: str = Field(description="What happened, what is kept, and what to do.")
    blocks_resume: bool = Field(description="If false, it restarts from its files when it is next used.")


class NodeLost(BaseModel):
    since: datetime
    may_return: bool = Field(description="False once the node has been removed, or has another disk.")
    stored_age_seconds: int | None = Field(description="Of `stored_at`. Null if there is nothing to recover.")
    keeps_memory: bool = Field(description="Whether a recovery would restore memory, and not only files.")
    detail: str


class SessionOut(BaseModel):
    id: UUID
    tenant: str
    owner: str
    generation: int
    parent: UUID | None = Field(description="The checkpoint that it began from.")
    template: str | None = Field(description="The name of the template that it began from.")
    name: str
    labels: dict[str, str]
    image: str
    image_digest: str = Field(description="Empty until its image has been built.")
    runtime_class: str
    keeps: str = Field(description="What its next suspension will keep: `snapshot` or `files`.")
    runtime_build: str
    credentials: list[str]
    withdrawn_credentials: list[str]
    failing_credentials: list[str] = Field(description="Those of its credentials that cannot be renewed.")
    egress: list[str] | None
    inputs: list[UUID]
    limits: LimitsOut
    unenforced: list[str]
    idle_seconds: int
    max_awake_seconds: int | None
    expires_at: datetime | None
    hold_until: datetime | None
    created_at: datetime
    changed_at: datetime = Field(description="When it entered its state.")
    state: str = Field(description=", ".join(Session.State.values))
    reason: str | None
    reason_detail: str | None
    revocation: RevocationOut | None = Field(description="While suspended or queued: what it has lost.")
    node_lost: NodeLost | None = Field(description="While its latest state is only on a lost node.")
    priority: str
    queue_position: int | None = Field(None, description="While queued: from 1, across all tenants.")
    waiting_for: str | None = Field(
        None,
        description="While queued: `running`, `cpus`, `memory_mb`, `gpus`, `disk`, `kept_room`, "
        "`unsaved`, `turn`, `machine` or `image`. With `reason: no_node`: `node`, `own_node`, `upload`, "
        "`runtime_class`, `build` or `cpu_features`.",
    )
    storage_bytes: int = Field(description="Its volume, snapshot, logs and recordings, as last measured.")
    kept: Literal["snapshot", "files"] | None
    node: str = Field(description="The node that runs it, or that last had it.")
    in_bucket: bool = Field(description="Whether its latest state is in the bucket, and outlasts its node.")
    stored_at: datetime | None = Field(description="The instant that its last state in the bucket shows.")
    store_error: str | None = Field(description="Why its last upload failed, until one succeeds.")
    last_resume: LastResume | None
    snapshot_error: str | None = Field(description="Why the last snapshot failed, until one succeeds.")
    awake_because: list[str]
    suspends_at: datetime | None = Field(description="When it will be suspended, if it stays idle.")
    frozen: bool = Field(description="Paused while idle or `yielded`, using no CPU. It thaws automatically.")
    memory_bytes: int | None = Field(description="Host memory in use, including the page cache.")


def _place_fields(place: queue.Place | None) -> dict[str, Any]:
    if place is None:
        return {}
    why = {"reason": place.reason, "reason_detail": place.detail, "waiting_for": place.waiting_for}
    return {"queue_position": place.position, **why}


def describe(found: list[Session]) -> list[dict[str, Any]]:
    live_states = managing.live_states(found)
    ids = tuple(session.pk for session in found)
    granted, inputs = grants.held_by_each(ids), upload_ids_of(ids)
    return [
        vars(session)
        | {
            name: getattr(session, name) or None
            for name in ("reason", "reason_detail", "kept", "snapshot_error", "store_error", "template")
        }
        | {"tenant": session.tenant.slug, "owner": session.owner.name, "keeps": session.keeps}
        | dict(
            zip(
                ("credentials", "withdrawn_credentials"),
                grants.names_of(session, granted[session.pk]),
                strict=True,
            )
        )
        | {"failing_credentials": grants.failing(session, granted[session.pk])}
        | {"inputs": inputs[session.pk], "parent": session.parent_id, "node": session.node_id}
        | {"storage_bytes": session.volume_bytes + session.snapshot_bytes + session.output_bytes}
        | vars(live)
        | {"revocation": live.revocation and vars(live.revocation)}
        | {"node_lost": live.node_lost and vars(live.node_lost)}
        | _place_fields(live.place)
        for session, live in zip(found, live_states, strict=True)
    ]


@router.post("/sessions", response={201: SessionOut}, openapi_extra=IDEMPOTENT)
def create_session(
    request: Request, body: NewSession | None = None, tenant: str | None = None
) -> Status[Any]:
    """Every field is optional."""
    body = body or NewSession()
    fields = body.model_dump(exclude_none=True)
    key = once(request, body)
    # A repeat must find its session even if the checkpoint has gone since.
    if fields.pop("checkpoint", None) is not None and not key.is_repeat():
        fields["checkpoint"] = checkpoint_for(request.auth, str(body.checkpoint), need=Can.CONTROL)
    created = managing.create_session(
        tenant_for(request.auth, tenant), actor=request.auth, once=key, **fields
    )
    return Status(201, describe([created])[0])


@router.get("/sessions", response=Page[SessionOut])
def list_sessions(
    request: Request,
    paging: Query[Paging],
    state: Annotated[list[str] | None, Query(description="May be repeated.")] = None,
    label: Annotated[list[str] | None, Query(description="`key=value`, or `key`. All must match.")] = None,
    name: str | None = None,
    tenant: str | None = None,
) -> dict[str, Any]:
    """Newest first."""
    visible = sessions_for(request.auth)
    if tenant:
        visible = visible.filter(tenant=tenant_for(request.auth, tenant))
    found = managing.matching(visible, states=state or [], labels=label or [], name=name)
    return page_of(found, paging, describe, order="-created_at")


@router.get("/sessions/{session_id}", response=SessionOut)
def get_session(request: Request, session_id: str, wait_seconds: WaitSeconds = 0) -> dict[str, Any]:
    """Does not resume the session or keep it awake."""
    session = session_for(request.auth, session_id, need=Can.WATCH)
    if wait_seconds:
        operations.settle(session, wait_seconds, queue_seconds=wait_seconds)
    return describe([session])[0]


@router.patch("/sessions/{session_id}", response=SessionOut)
def change_session(request: Request, session_id: str, body: SessionPatch) -> dict[str, Any]:
    """Does not resume the session. Limits that need a restart are a 409 `restart_needed`, unless allowed."""
    session = session_for(request.auth, session_id, need=Can.OWN)
    changed = resizing.update_session(session, actor=request.auth, **body.model_dump(exclude_unset=True))
    return describe([changed])[0]


@router.get("/sessions/{session_id}/env", response=Environment)
def get_env(request: Request, session_id: str) -> Environment:
    return Environment(env=session_for(request.auth, session_id, need=Can.CONTROL).env)


@router.delete("/sessions/{session_id}", response=SessionOut)
def delete_session(request: Request, session_id: str, wait_seconds: WaitSeconds = 30) -> dict[str, Any]:
    """Stops it and erases its files and output, from any state. Its record and events stay."""
    session = session_for(request.auth, session_id, need=Can.OWN)
    return describe([operations.end_session(session, actor=request.auth, wait_seconds=wait_seconds)])[0]


@router.post("/sessions/{session_id}/suspend", response=SessionOut)
def suspend_session(request: Request, session_id: str, body: Suspension | None = None) -> dict[str, Any]:
    """A snapshot that fails is a 409 `snapshot_failed`, with `holders`. The session keeps its memory."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    operations.suspend_session(session, actor=request.auth, **(body or Suspension()).model_dump())
    return describe([session])[0]


@router.post("/sessions/{session_id}/resume", response=SessionOut)
def resume_session(request: Request, session_id: str, body: Wait | None = None) -> dict[str, Any]:
    """Rarely needed: a command, a file call or a keystroke resumes it too."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    operations.wake(session, actor=request.auth, wait_seconds=(body or Wait()).wait_seconds)
    return describe([session])[0]


@router.post("/sessions/{session_id}/recover", response=SessionOut)
def recover_session(request: Request, session_id: str) -> dict[str, Any]:
    """Go back to `stored_at`. If its lost node returns, the newer data becomes a checkpoint."""
    session = session_for(request.auth, session_id, need=Can.OWN)
    return describe([recovery.recover_session(session, actor=request.auth)])[0]


@router.post("/sessions/{session_id}/confirm-stop", response=SessionOut)
def confirm_stop(request: Request, session_id: str, body: Wait | None = None) -> dict[str, Any]:
    """Operator only. Retries stopping a quarantined session. On success, its capacity is released."""
    session = session_for(request.auth, session_id, need=Can.OWN)
    quarantine.confirm_stop(session, actor=request.auth, wait_seconds=(body or Wait()).wait_seconds)
    return describe([session])[0]


@router.put("/sessions/{session_id}/hold", response=SessionOut)
def hold_session(request: Request, session_id: str, body: Hold) -> dict[str, Any]:
    """Resumes the session, and keeps it from being frozen or suspended while idle."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    return describe([managing.hold_session(session, body.seconds, actor=request.auth)])[0]
