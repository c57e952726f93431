from django.db import models


class Node(models.Model):
    """A daemon that runs sandboxes."""

    class State(models.TextChoices):
        READY = "ready"
        # It is given no more sessions.
        CORDONED = "cordoned"
        DRAINING = "draining"
        DRAINED = "drained"

    ACCEPTS_SESSIONS = models.Q(state=State.READY, lost_at=None)
    # With a disk's id, the name of a row that is never listed and always lost. It has what was on that disk
    # when its node was removed or came back with another.
    GONE = "(removed) "

    name = models.CharField(primary_key=True, max_length=63)
    # Empty for the node that the settings name.
    url = models.CharField(max_length=300, blank=True)
    # For a pool's node, the pool's host name. Its certificate has that, and not its address.
    certified_as = models.CharField(max_length=253, blank=True)
    # The operator's choice, which outlasts a loss.
    state = models.CharField(max_length=16, choices=State, default=State.READY)
    # The operator's choice, set aside while the node drains at its own request, until it next starts.
    state_after_restart = models.CharField(max_length=16, choices=State, blank=True)
    # Of its data folder. Another one under the same name has none of its sessions.
    disk_id = models.CharField(max_length=32, blank=True)
    # By the database's clock. No sandbox of its runs after this.
    lease_until = models.DateTimeField(null=True)
    lost_at = models.DateTimeField(null=True)
    # As last seen. One that does not is given no sessions.
    answers = models.BooleanField(default=True)
    # What it can run, as last seen: by runtime class, why it cannot, or nothing; by driver, its builds.
    classes = models.JSONField(default=dict)
    builds = models.JSONField(default=dict)
    cpu_features = models.JSONField(default=list)
    # How far its journal has been read.
    journal_id = models.CharField(max_length=32, blank=True)
    journal_cursor = models.PositiveBigIntegerField(default=0)
    # Its host, as last seen.
    cores = models.PositiveIntegerField(default=0)
    memory_mb = models.PositiveBigIntegerField(default=0)
    disk_mb = models.PositiveBigIntegerField(default=0)
    disk_free_mb = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def is_gone(cls, name: str) -> bool:
        return name.startswith(cls.GONE)

    @property
    def shown_state(self) -> str:
        """A drained node has nothing to lose, and is expected to stop."""
        return "lost" if self.lost_at and self.state != self.State.DRAINED else self.state


class RevokedDigest(models.Model):
    """An image or a runtime build that may not run."""

    digest = models.CharField(primary_key=True, max_length=80)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.digest
