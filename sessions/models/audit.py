from django.db import models

from sessions.models.sessions import Session
from sessions.models.tenants import Tenant


class Event(models.Model):
    """One line of the audit trail. It outlives what it describes."""

    tenant = models.ForeignKey(Tenant, models.SET_NULL, null=True, related_name="events")
    session = models.ForeignKey(Session, models.SET_NULL, null=True, related_name="events")
    generation = models.PositiveIntegerField(null=True)
    kind = models.CharField(max_length=64)
    at = models.DateTimeField(auto_now_add=True)
    actor = models.CharField(max_length=150)
    detail = models.JSONField(default=dict)
    # Someone may have lost access by it, so open streams must be authorised again.
    revokes = models.BooleanField(default=False)

    class Meta:
        indexes = [models.Index(fields=["id"], condition=models.Q(revokes=True), name="revoking_events")]

    def __str__(self) -> str:
        return f"{self.kind} by {self.actor}"
