import uuid

from django.db import models

from sessions.models.sessions import Session
from sessions.models.tenants import Tenant, User


class Blob(models.Model):
    """Content that is, or is about to be, in a tenant's storage. See sessions.content.blobs."""

    # Not a foreign key: the row must outlive its tenant, or the content would never be erased.
    tenant_id = models.BigIntegerField()
    sha256 = models.CharField(max_length=64)
    size = models.PositiveBigIntegerField()
    # No upload or artifact has it, so it is charged by itself until it has been erased.
    unused = models.BooleanField(default=False)
    # A process has claimed it for erasing. Once this passes, another may take over.
    erasing_until = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["tenant_id"], condition=models.Q(unused=True), name="unused_blobs")]
        constraints = [models.UniqueConstraint(fields=["tenant_id", "sha256"], name="one_blob_per_content")]

    def __str__(self) -> str:
        return self.sha256


class Transfer(models.Model):
    """An upload, import or download in progress. See sessions.content.transfers."""

    tenant_id = models.BigIntegerField(db_index=True)
    # What its tenant is charged for it.
    size = models.PositiveBigIntegerField(default=0)
    blobs = models.ManyToManyField(Blob, related_name="transfers")
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Transfer {self.pk}"


class Upload(models.Model):
    """A file, or the files of an archive, that sessions can be given under /input."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="uploads")
    owner = models.ForeignKey(User, models.CASCADE, related_name="uploads")
    name = models.CharField(max_length=255)
    unpacked = models.BooleanField()
    # The archive's one top folder, if it is left out of the paths.
    stripped_folder = models.TextField(blank=True, default="")
    size = models.PositiveBigIntegerField()
    file_count = models.PositiveIntegerField()
    created_at = models.DateTimeField(auto_now_add=True)
    sessions = models.ManyToManyField(Session, related_name="inputs")

    def __str__(self) -> str:
        return self.name


class UploadedFile(models.Model):
    upload = models.ForeignKey(Upload, models.CASCADE, related_name="files")
    # Relative to /input, with forward slashes.
    path = models.TextField()
    size = models.PositiveBigIntegerField()
    sha256 = models.CharField(max_length=64, db_index=True)
    executable = models.BooleanField(default=False)
    # For a symbolic link, where it points. That is also its content.
    target = models.TextField(blank=True, default="")
    # The folder that the link leads to, if the archive has it. An empty one has no other row.
    target_folder = models.TextField(blank=True, default="")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["upload", "path"], name="one_uploaded_file_per_path")]

    def __str__(self) -> str:
        return self.path
