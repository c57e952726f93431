"""What the API says of its objects. `fields` has the whole reply, with whatever a later release adds."""

import base64
import dataclasses
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self, TypedDict

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Model:
    fields: Json = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_json(cls, reply: Json) -> Self:
        known = {each.name: reply.get(each.name) for each in dataclasses.fields(cls)} | {"fields": reply}
        times = {
            name: datetime.fromisoformat(str(at)) for name, at in known.items() if name.endswith("_at") and at
        }
        return cls(**known | times)  # type: ignore[arg-type]


@dataclass(frozen=True)
class SessionInfo(Model):
    id: str
    name: str
    tenant: str
    owner: str
    state: str
    reason: str | None
    reason_detail: str | None
    generation: int
    image: str
    runtime_class: str
    labels: dict[str, str]
    kept: str | None
    last_resume: Json | None
    queue_position: int | None
    created_at: datetime
    expires_at: datetime | None
    limits: dict[str, float] = field(default_factory=dict)
    # The id of the checkpoint, and the name of the template, that it began from.
    parent: str | None = None
    template: str | None = None
    node: str | None = None
    # Whether the bucket has its latest state, and the instant of the last state that it has.
    in_bucket: bool = False
    stored_at: datetime | None = None
    # Set while it waits for a lost node. Its `detail` says what `recover` would go back to.
    node_lost: Json | None = None


@dataclass(frozen=True)
class Checkpoint(Model):
    """Without `memory` it has only files, so no process runs in what starts from it."""

    id: str
    name: str
    session: str
    kind: str
    memory: bool
    files_only_reason: str | None
    size_bytes: int
    created_at: datetime


@dataclass(frozen=True)
class Template(Model):
    """`notice` says why it has only files, if so."""

    id: str
    name: str
    maker: str
    shared: bool
    state: Literal["building", "ready", "failed"]
    reason: str | None
    reason_detail: str | None
    memory: bool | None
    notice: str | None
    size_bytes: int
    image: str
    created_at: datetime


@dataclass(frozen=True)
class Credential(Model):
    """The public fields of its kind, such as `token_url`, are in `fields`. No secret is ever returned."""

    name: str
    owner: str
    shared: bool
    kind: str
    env: str
    hosts: list[str]
    unallowed_hosts: list[str]
    renewal_error: str | None
    renewal_stopped_at: datetime | None


@dataclass(frozen=True)
class Rule(Model):
    id: str
    hosts: list[str]
    methods: list[str]
    paths: list[str]
    preset: str | None
    private: bool


@dataclass(frozen=True)
class Denial(Model):
    id: int
    session: str
    host: str
    port: int
    reason: str
    detail: str
    method: str | None
    path: str | None


@dataclass(frozen=True)
class Image(Model):
    """The installation's own have no `id`, `tenant` or `source`. `error` has `code`, `detail` and `host`."""

    id: str | None
    name: str
    tenant: str | None
    source: str | None
    state: Literal["unbuilt", "building", "importing", "ready", "failed"]
    error: Json | None
    digest: str
    size_bytes: int
    revoked: bool


@dataclass(frozen=True)
class Notice(Model):
    """Something that was lost before a command started, such as `memory_lost` or `shell_reset`."""

    kind: str
    detail: str


@dataclass(frozen=True)
class CommandInfo(Model):
    """`stdout` and `stderr` are safe text: the head and the tail, if `truncated`."""

    id: str
    state: str
    exit_code: int | None
    reason: str | None
    stdout: str
    stderr: str
    truncated: bool
    duration_ms: int | None
    denied_hosts: list[str]
    notices: list[Notice] = field(default_factory=list)

    @classmethod
    def from_json(cls, reply: Json) -> Self:
        notices = [Notice.from_json(each) for each in reply.get("notices", [])]
        return dataclasses.replace(super().from_json(reply), notices=notices)

    @property
    def finished(self) -> bool:
        return self.state not in ("running", "cancelling")


@dataclass(frozen=True)
class Result(Model):
    """A value or a display. `png` is None if it has no image, or if `text` says that one is withheld."""

    text: str
    html: str | None
    png: bytes | None = field(repr=False)
    # Whether it is the value of the code's last expression.
    main: bool

    @classmethod
    def from_json(cls, reply: Json) -> Self:
        png = base64.b64decode(reply["png"]) if reply.get("png") else None
        return dataclasses.replace(super().from_json(reply), png=png)


@dataclass(frozen=True)
class ExecutionError(Model):
    """What the code raised."""

    name: str
    value: str
    traceback: str


@dataclass(frozen=True)
class ExecutionInfo(CommandInfo):
    """`results` and `error` are known once it has finished."""

    kernel: str = "default"
    results: list[Result] = field(default_factory=list)
    error: ExecutionError | None = None

    @classmethod
    def from_json(cls, reply: Json) -> Self:
        results = [Result.from_json(each) for each in reply["results"]]
        error = reply["error"] and ExecutionError.from_json(reply["error"])
        return dataclasses.replace(super().from_json(reply), results=results, error=error)


@dataclass(frozen=True)
class Port(Model):
    port: int
    command: str


@dataclass(frozen=True)
class Preview(Model):
    """A link's `url` holds its secret, so a list of previews has None for it."""

    id: str
    port: int | None
    access: Literal["members", "link"]
    url: str | None
    created_at: datetime
    expires_at: datetime | None


@dataclass(frozen=True)
class Output:
    """A piece of safe text or, where output was dropped before it was read, the size of the gap."""

    stream: Literal["stdout", "stderr"]
    text: str
    dropped_bytes: int = 0


@dataclass(frozen=True)
class Entry(Model):
    name: str
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified_at: datetime
    target: str | None


@dataclass(frozen=True)
class Artifact(Model):
    id: str
    session: str
    path: str
    size: int
    sha256: str
    media_type: str
    findings: list[Json]
    state: str
    decision_note: str | None
    created_at: datetime
    # When its content is erased. None while it is pending.
    expires_at: datetime | None = None


@dataclass(frozen=True)
class Publication(Model):
    id: str
    state: str
    artifacts: list[Artifact]
    skipped: list[Json]

    @classmethod
    def from_json(cls, reply: Json) -> Self:
        artifacts = [Artifact.from_json(each) for each in reply["artifacts"]]
        return dataclasses.replace(super().from_json(reply), artifacts=artifacts)


class SessionSettings(TypedDict, total=False):
    name: str | None
    labels: dict[str, str] | None
    idle_seconds: int | None
    max_awake_seconds: int | None
    expires_at: datetime | None
    credentials: list[str] | None
    egress: list[str] | None


class SessionChanges(SessionSettings, total=False):
    """A limit that is left out stays as it is. `env` replaces all of the variables."""

    limits: dict[str, float | None] | None
    env: dict[str, str] | None
    allow_restart: bool


@dataclass(frozen=True)
class Webhook(Model):
    id: str
    name: str
    owner: str
    host: str
    kinds: list[str]
    format: str
    private: bool
    paused: str | None
    error: str | None
    created_at: datetime
    # Only from `create_webhook`.
    secret: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Delivery(Model):
    id: str
    kind: str
    body: Json
    state: str
    attempts: int
    status: int | None
    error: str | None
    created_at: datetime
    next_attempt_at: datetime | None


class SessionOptions(SessionSettings, total=False):
    template: str
    checkpoint: Checkpoint | str
    image: str
    runtime_class: str
    limits: dict[str, float]
    env: dict[str, str]
    inputs: list[str]
    priority: Literal["interactive", "batch"]


class CredentialFields(TypedDict, total=False):
    """docs/credentials.md says which each kind takes."""

    hosts: list[str]
    username: str
    shared: bool
    swap_in: list[Literal["header", "query", "path"]]
    methods: list[str]
    paths: list[str]
    secret: str
    token_url: str
    client_id: str
    client_secret: str
    client_auth: str
    refresh_token: str
    scope: str
    audience: str
    resource: str
    private_key: str
    key_id: str
    issuer: str
    subject: str
    app_id: str | int
    installation_id: str | int
    api_url: str
    repositories: list[str]
    permissions: dict[str, str]
    access_key_id: str
    secret_access_key: str
    role_arn: str
    external_id: str
    region: str
    allowed_secret_calls: list[str]


class BuildOptions(TypedDict, total=False):
    image: str
    template: str
    runtime_class: str
    limits: dict[str, float]
    env: dict[str, str]
    inputs: list[str]
    credentials: list[str]
    egress: list[str]
    labels: dict[str, str]
    memory: bool
    timeout_seconds: int


class CodeOptions(TypedDict, total=False):
    kernel: str
    env: dict[str, str]
    timeout_seconds: float | None


class CommandOptions(TypedDict, total=False):
    cwd: str
    env: dict[str, str]
    user: Literal["user", "root"]
    stdin: str | bool
    timeout_seconds: float
    shell: str
