import uuid

from django.db import models


class Installation(models.Model):
    """The one row of the operator's choices."""

    # Its nodes remember it. A restore that has none of their disks makes a new one.
    identity = models.UUIDField(default=uuid.uuid4)
    # These hold only what differs from the defaults.
    default_quota = models.JSONField(default=dict)
    capacity = models.JSONField(default=dict)
    worker_seen_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return "The installation"

    @classmethod
    def current(cls) -> "Installation":
        # Several times in each start, and this takes a third as long as `get`.
        found = cls.objects.raw("SELECT * FROM sandboxes_installation WHERE id = 1")
        return found[0] if found else cls.objects.get_or_create(pk=1)[0]
