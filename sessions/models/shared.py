"""What all the nodes of an installation with a bucket have in common."""

import uuid

from django.db import models
from django.utils import timezone
from msgspec import convert

from runtimes.protocol.shared import NamedImage
from sessions.models.nodes import Node
from sessions.models.stored import StoredState
from sessions.models.tenants import Tenant


class GatewayAuthority(models.Model):
    """The one CA that every node's gateway signs with."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    fingerprint = models.CharField(max_length=64)
    # Its key and certificate, encrypted: see sessions.core.vault.
    sealed = models.TextField()

    def __str__(self) -> str:
        return self.fingerprint[:8]


class SharedEntry(models.Model):
    """An image, a guest agent or a microVM's disk that is in the bucket, or is to be."""

    digest = models.CharField(primary_key=True, max_length=80)
    # Whose key it is under. Null for the installation's own.
    tenant = models.ForeignKey(Tenant, models.CASCADE, null=True, related_name="shared_entries")
    stored = models.ForeignKey(StoredState, models.PROTECT, null=True, related_name="entries")
    # The id of the only upload that may be committed.
    upload = models.UUIDField(null=True)
    failed_at = models.DateTimeField(null=True)
    error = models.TextField(blank=True)
    # When it was last seen to be needed.
    needed_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.digest


class ImageName(models.Model):
    """A `runtimes.protocol.shared.NamedImage`. One that was removed stays, or a node could bring it back."""

    name = models.CharField(primary_key=True, max_length=63)
    digest = models.CharField(max_length=80, blank=True)
    size_bytes = models.PositiveBigIntegerField()
    source = models.TextField(blank=True)
    recipe = models.PositiveIntegerField()
    chosen_at = models.FloatField()
    # The one that proposed it.
    node = models.ForeignKey(Node, models.SET_NULL, null=True, related_name="image_names")

    def __str__(self) -> str:
        return self.name

    @property
    def named(self) -> NamedImage:
        return convert(self, NamedImage, from_attributes=True)


class NodeOffer(models.Model):
    """Apart from the node's row, which is read far more often."""

    node = models.OneToOneField(Node, models.CASCADE, primary_key=True, related_name="offer")
    # A `sessions.catalog.node_offers.Offer`, as text so that equal ones can be told at once.
    offer = models.TextField()

    def __str__(self) -> str:
        return self.node_id
