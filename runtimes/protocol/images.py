"""Calls that build a shipped image, and that import and erase a tenant's own."""

from typing import Literal
from uuid import UUID

from msgspec import Struct

from runtimes.protocol.leases import Lease
from runtimes.protocol.messages import Request


class ImportFailed(Exception):
    """`host` is the `host:port` that a rule, or the credential, would have to allow."""

    def __init__(self, code: str, detail: str, host: str | None = None) -> None:
        super().__init__(detail)
        self.code, self.detail, self.host = code, detail, host


class Failure(Struct):
    code: str
    detail: str
    host: str | None = None


class ImportStatus(Struct):
    stage: Literal["downloading", "waiting", "unpacking", "done"] = "downloading"
    downloaded_bytes: int = 0
    download_bytes: int = 0
    size_bytes: int = 0
    # These two are set when it is done.
    digest: str = ""
    manifest_digest: str = ""
    failure: Failure | None = None


class AdvanceImport(Request[ImportStatus]):
    """Begin an import, or renew the authority of one under way. Without a lease it makes no connection."""

    image: UUID
    source: str
    # Part of the digest, so that two tenants never share one, nor its revocation.
    salt: str
    # Its one secret, if it has any, is the password of `username`.
    lease: Lease
    username: str
    # What the tenant may store, and what it stores beside this image.
    quota_bytes: int
    stored_bytes: int


class EraseImage(Request[bool]):
    """Stop the import, and remove what it made. False if the store is busy, and the call must be repeated."""

    image: UUID
    # They are then collected once nothing needs them.
    keep_files: bool = False
    # Finds the files on a node that has only fetched them.
    digest: str = ""


class ImageBuildStatus(Struct):
    """At most one field is set. None is, if nobody has asked for the image."""

    stage: str = ""
    error: str = ""
    digest: str = ""


class AdvanceImageBuild(Request[ImageBuildStatus]):
    """Begin to build a shipped image, unless it exists or is being built."""

    name: str
    # After a failure, a new asker begins the build again.
    asker: str
