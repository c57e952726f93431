from typing import TYPE_CHECKING

from django.db import models
from django.utils import timezone

from sessions.models.tenants import Tenant


class DeletedTenant(models.Model):
    """Holds a deleted tenant's events and usage. A later tenant may get its slug, and even its id."""

    slug = models.SlugField(max_length=63)
    deleted_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        """Its key, which no slug can be."""
        return f"{self.slug}~{self.pk}"


class OutlivesTenant(models.Model):
    if TYPE_CHECKING:
        tenant: models.ForeignKey[Tenant | None, Tenant | None]
    deleted_tenant = models.ForeignKey(
        DeletedTenant, models.PROTECT, null=True, db_index=False, related_name="+"
    )

    class Meta:
        abstract = True
        # Partial, so that recording an event has no more indexes to write.
        indexes = [
            models.Index(
                fields=["deleted_tenant"],
                condition=models.Q(deleted_tenant__isnull=False),
                name="%(class)s_of_deleted",
            )
        ]

    @property
    def tenant_slug(self) -> str | None:
        tenant = self.tenant or self.deleted_tenant
        return tenant.slug if tenant else None

    @property
    def deleted_tenant_key(self) -> str | None:
        return str(self.deleted_tenant) if self.deleted_tenant else None
