from django.db import models

from sessions.models.deleted_tenants import OutlivesTenant
from sessions.models.sessions import Session
from sessions.models.tenants import Tenant


class Event(OutlivesTenant):
    """One line of the audit trail. It outlives what it describes."""

    tenant = models.ForeignKey(Tenant, models.SET_NULL, null=True, related_name="events")
    # Once its tenant is deleted, only the id is left.
    session = models.ForeignKey(
        Session, models.DO_NOTHING, null=True, db_constraint=False, related_name="events"
    )
    session_name = models.CharField(max_length=100, blank=True)
    generation = models.PositiveIntegerField(null=True)
    kind = models.CharField(max_length=64)
    at = models.DateTimeField(auto_now_add=True)
    actor = models.CharField(max_length=150)
    detail = models.JSONField(default=dict)
    # Someone may have lost access by it, so open streams must be authorised again.
    revokes = models.BooleanField(default=False)

    class Meta:
        indexes = [
            *OutlivesTenant.Meta.indexes,
            models.Index(fields=["id"], condition=models.Q(revokes=True), name="revoking_events"),
            # For the rate limit, which would otherwise read a tenant's whole trail under the write lock.
            models.Index(
                fields=["tenant", "at"],
                condition=models.Q(kind="credential_test_started"),
                name="credential_tests",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.kind} by {self.actor}"

    @property
    def session_label(self) -> str:
        return self.session_name or (self.session_id.hex[:8] if self.session_id else "")
