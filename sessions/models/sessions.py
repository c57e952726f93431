import uuid

from django.db import models
from django.utils import timezone
from guardian.models import UserObjectPermissionBase
from msgspec import convert

from runtimes.drivers import DRIVERS, Driver
from runtimes.protocol.specs import Limits, Spec
from sessions.models.nodes import Node
from sessions.models.stored import Storable, StoredState
from sessions.models.tenants import Tenant, User


class Session(Storable):
    class State(models.TextChoices):
        QUEUED = "queued"
        STARTING = "starting"
        RUNNING = "running"
        SUSPENDING = "suspending"
        SUSPENDED = "suspended"
        RESUMING = "resuming"
        STOPPING = "stopping"
        QUARANTINED = "quarantined"
        ENDED = "ended"

    class Kept(models.TextChoices):
        SNAPSHOT = "snapshot"
        FILES = "files"

    class Priority(models.TextChoices):
        INTERACTIVE = "interactive"
        BATCH = "batch"

    IN_TRANSIT = (State.STARTING, State.SUSPENDING, State.RESUMING, State.STOPPING)
    ASLEEP = (State.QUEUED, State.SUSPENDED)
    UNENDED = (*ASLEEP, *IN_TRANSIT, State.RUNNING, State.QUARANTINED)
    # The three kinds of queued session. The first has no `image_digest` until its image is built.
    # The last has been admitted, and its cluster has no machine for it.
    AWAITS_IMAGE = models.Q(state=State.QUEUED, reason="building_image")
    AWAITS_ROOM = models.Q(state=State.QUEUED, charged=False) & ~models.Q(reason="building_image")
    AWAITS_MACHINE = models.Q(state=State.QUEUED, charged=True)
    # It has yielded, and could not be saved. It has no lease until it is admitted again.
    AWAITS_THAW = models.Q(charged=True, frozen_mb__isnull=False)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="sessions")
    owner = models.ForeignKey(User, models.PROTECT, related_name="sessions")
    node = models.ForeignKey(Node, models.PROTECT, related_name="sessions")
    created_at = models.DateTimeField(auto_now_add=True)

    name = models.CharField(max_length=100, blank=True)
    labels = models.JSONField(default=dict)
    image = models.CharField(max_length=200)
    image_digest = models.CharField(max_length=80)
    runtime_build = models.CharField(max_length=80, blank=True)
    runtime_class = models.CharField(max_length=63)
    # What its class gave it when its sandbox was last booted: fields of `runtimes.protocol.specs.Spec`.
    runtime = models.JSONField(default=dict)
    limits = models.JSONField()
    unenforced = models.JSONField(default=list)
    env = models.JSONField(default=dict)
    # Counts the changes to `limits` and `env`. Until the second catches up, its sandbox may lack the latest.
    revision = models.PositiveIntegerField(default=0)
    applied_revision = models.PositiveIntegerField(default=0)
    # The only hosts that it may reach, within the tenant's rules. Null leaves it all of those.
    egress = models.JSONField(null=True)

    # The checkpoint that it began from.
    parent = models.ForeignKey("Checkpoint", models.SET_NULL, null=True, related_name="copies")
    # The name of the template that it began from, which may since have been replaced.
    template = models.CharField(max_length=100, blank=True)
    # The checkpoint that its next start begins from, as a new copy or for a rollback.
    seed = models.ForeignKey("Checkpoint", models.SET_NULL, null=True, related_name="seeded")
    # A copy's placeholders are in its memory, so they derive from this id in place of its own.
    placeholder_seed = models.UUIDField(null=True)
    # What its owner may widen `egress` to, if they could not have widened its source's.
    egress_ceiling = models.JSONField(null=True)
    # The ids of those who owned the sessions that it descends from. Its work is theirs too, for review.
    source_owners = models.JSONField(default=list)

    idle_seconds = models.PositiveIntegerField()
    max_awake_seconds = models.PositiveIntegerField(null=True)
    expires_at = models.DateTimeField(null=True)
    hold_until = models.DateTimeField(null=True)

    state = models.CharField(max_length=16, choices=State, default=State.STARTING)
    reason = models.CharField(max_length=40, blank=True)
    reason_detail = models.TextField(blank=True)
    kept = models.CharField(max_length=16, choices=Kept, blank=True)
    changed_at = models.DateTimeField()
    # Zero until it has first been admitted.
    generation = models.PositiveIntegerField(default=1)
    # Counts the orders given to the node, which refuses one older than the last that it carried out.
    operation = models.PositiveIntegerField(default=1)
    # The current order, so that any process can repeat it: a `sessions.lifecycle.orders.StoredOrder`.
    order = models.JSONField(default=dict)
    deadline = models.DateTimeField(null=True)

    awake_since = models.DateTimeField(null=True)
    last_resume = models.JSONField(null=True)
    snapshot_error = models.TextField(blank=True)
    snapshot_holders = models.JSONField(default=list)
    # The operator has asked for it to leave its runtime build, and it has yet to.
    to_move = models.BooleanField(default=False)
    # It has a snapshot that is yet to be compressed.
    to_pack = models.BooleanField(default=False)

    priority = models.CharField(max_length=16, choices=Priority, default=Priority.INTERACTIVE)
    # It counts against the quota from its admission until its sandbox is confirmed stopped.
    charged = models.BooleanField(default=False)
    # Its charge, as columns that can be summed. The host is charged the runtime's overhead too.
    cpus = models.FloatField(default=0)
    memory_mb = models.PositiveIntegerField(default=0)
    host_memory_mb = models.PositiveIntegerField(default=0)
    gpus = models.PositiveSmallIntegerField(default=0)

    # How much of it the usage history has: up to this time, and this much of this generation's CPU.
    # That is null for a sandbox from before CPU was recorded, until its first reading.
    metered_at = models.DateTimeField(default=timezone.now)
    metered_cpu_seconds = models.FloatField(null=True, default=0)

    # When it was last given capacity, and when it last had to give that to another tenant.
    admitted_at = models.DateTimeField(null=True)
    yielded_at = models.DateTimeField(null=True)
    # It has yielded, and is to come back by itself.
    returns = models.BooleanField(default=False)
    # With `returns`: it was suspended for a drain, and comes back once it is in the bucket.
    moving = models.BooleanField(default=False)
    # While it awaits a thaw, all that the host is charged for it.
    frozen_mb = models.PositiveIntegerField(null=True)

    # Whether its node has its latest state, and whether the bucket has. Both may.
    on_node = models.BooleanField(default=True)
    in_bucket = models.BooleanField(default=False)
    # The last state that reached the bucket, and the instant that it shows.
    stored = models.ForeignKey(StoredState, models.PROTECT, null=True, related_name="sessions")
    stored_at = models.DateTimeField(null=True)
    # While it is in the bucket: from when its node's copy may be evicted. Null if that has none of it.
    cached_until = models.DateTimeField(null=True)
    # Its owner has been told that it waits for a lost node.
    stranded = models.BooleanField(default=False)
    # From a recovery until its next start: the instant that it went back to.
    recovered_to = models.DateTimeField(null=True)

    # Its volume and /input; its snapshot; its commands' logs and its recordings.
    volume_bytes = models.PositiveBigIntegerField(default=0)
    snapshot_bytes = models.PositiveBigIntegerField(default=0)
    output_bytes = models.PositiveBigIntegerField(default=0)
    # The part of its volume that is charged already, to another session that shares those blocks.
    repeated_bytes = models.PositiveBigIntegerField(default=0)
    # False from a stop until those have been read from the node.
    measured = models.BooleanField(default=True)

    class Meta:
        default_permissions = ()
        permissions = [("watch_session", "Can watch"), ("control_session", "Can control")]
        indexes = [
            models.Index(fields=["state", "tenant", "priority", "changed_at"], name="session_lines"),
            models.Index(
                fields=[
                    "tenant",
                    "state",
                    "volume_bytes",
                    "snapshot_bytes",
                    "output_bytes",
                    "repeated_bytes",
                ],
                name="session_sizes",
            ),
            models.Index(
                fields=["tenant", "priority"], condition=models.Q(charged=True), name="charged_sessions"
            ),
            models.Index(fields=["node"], condition=models.Q(charged=True), name="charged_on_nodes"),
            models.Index(
                fields=["state"],
                condition=models.Q(charged=True, frozen_mb__isnull=False),
                name="frozen_sessions",
            ),
            models.Index(fields=["measured"], condition=models.Q(measured=False), name="unmeasured_sessions"),
            models.Index(fields=["changed_at"], condition=models.Q(to_pack=True), name="sessions_to_pack"),
            models.Index(fields=["to_move"], condition=models.Q(to_move=True), name="sessions_to_move"),
            models.Index(fields=["state"], condition=models.Q(returns=True), name="returning_sessions"),
            models.Index(fields=["stranded"], condition=models.Q(stranded=True), name="stranded_sessions"),
            models.Index(
                fields=["node"],
                condition=models.Q(in_bucket=False) & ~models.Q(state="ended"),
                name="unstored_sessions",
            ),
            models.Index(
                fields=["tenant", "node"],
                condition=models.Q(on_node=True) & ~models.Q(state="ended"),
                name="sessions_on_nodes",
            ),
            models.Index(
                fields=["yielded_at"], condition=models.Q(yielded_at__isnull=False), name="yielded_sessions"
            ),
            models.Index(
                fields=["node", "tenant", "store_at"],
                condition=models.Q(store_at__isnull=False) & ~models.Q(state="ended"),
                name="sessions_to_store",
            ),
            models.Index(
                fields=["node", "cached_until"],
                condition=models.Q(cached_until__isnull=False),
                name="cached_sessions",
            ),
            models.Index(fields=["created_at", "id"], name="newest_sessions"),
            models.Index(fields=["tenant", "created_at"]),
            models.Index(fields=["expires_at"]),
        ]

    def __str__(self) -> str:
        return self.name or self.id.hex[:8]

    @property
    def spec(self) -> Spec:
        return Spec(
            self.image,
            self.image_digest,
            convert(self.limits, Limits, strict=False),
            self.env,
            **self.runtime,
        )

    @property
    def awaits_machine(self) -> bool:
        return self.state == self.State.QUEUED and self.charged

    @property
    def is_deleted(self) -> bool:
        return self.state in (self.State.STOPPING, self.State.ENDED)

    @property
    def is_executing(self) -> bool:
        return self.state == self.State.RUNNING and not self.awaits_thaw

    @property
    def awaits_thaw(self) -> bool:
        return self.charged and self.frozen_mb is not None

    @property
    def has_yielded(self) -> bool:
        return not self.is_deleted and (self.returns or self.awaits_thaw)

    @property
    def driver(self) -> Driver:
        return DRIVERS[self.spec.driver]

    @property
    def can_be_stored(self) -> bool:
        return self.driver.has_local_volumes

    @property
    def allows_root(self) -> bool:
        return bool(self.runtime.get("allow_root", True))

    @property
    def keeps(self) -> str:
        return self.Kept.SNAPSHOT if self.runtime.get("keeps_memory", True) else self.Kept.FILES


class Share(UserObjectPermissionBase):
    """A django-guardian grant with a real foreign key, so that it cannot outlive its session."""

    content_object = models.ForeignKey(Session, models.CASCADE, related_name="shares")

    @property
    def access(self) -> str:
        return str(self.permission.codename).removesuffix("_session")
