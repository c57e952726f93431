"""Django's storage API on an S3-compatible bucket.

django-storages would fetch a whole object to open it, where a preview or a range needs a part of 10 GB.
"""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import BotoCoreError, ClientError
from django.core.files import File
from django.core.files.storage import Storage

from runtimes.bucket.objects import new_client
from sessions.core.errors import Unavailable

# Up to 10,000 parts, so objects of up to 160 GB; boto3 enlarges them beyond that.
PART_BYTES = 16 * 1024 * 1024
_TRANSFERS = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES, use_threads=False)

log = logging.getLogger(__name__)


@contextmanager
def _failures_explained(name: str) -> Iterator[None]:
    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError) as error:
        code = error.response["Error"].get("Code") if isinstance(error, ClientError) else type(error).__name__
        if code in ("404", "NoSuchKey"):
            raise FileNotFoundError(2, "It is not in the bucket", name) from None
        # Only the log may name the bucket and its address.
        log.warning("The object store failed: %s", error)
        detail = f"The object store failed ({code}). Try again, or ask the operator."
        raise Unavailable("storage_unavailable", detail) from error


class _Object(io.RawIOBase):
    """Streams from wherever it was last told to seek."""

    def __init__(self, client: Any, place: dict[str, str], size: int) -> None:
        self._client, self._place, self._size = client, place, size
        self._at = 0
        self._body: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = max(0, offset + (0, self._at, self._size)[whence])
        if target != self._at:
            self._disconnect()
            self._at = target
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        with _failures_explained(self._place["Key"]):
            try:
                data = self._read(len(buffer))
            except BotoCoreError:
                # A store drops a connection that a slow download has left idle.
                self._disconnect()
                data = self._read(len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def _read(self, count: int) -> bytes:
        if self._body is None:
            self._body = self._client.get_object(**self._place, Range=f"bytes={self._at}-")["Body"]
        return self._body.read(count)

    def _disconnect(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None

    def close(self) -> None:
        self._disconnect()
        super().close()


class BucketStorage(Storage):
    def __init__(self, bucket: str, prefix: str, **client: str | None) -> None:
        self._bucket, self._prefix = bucket, prefix
        self._client = new_client(**client)

    def _place(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def get_available_name(self, name: str, max_length: int | None = None) -> str:
        return name

    def _save(self, name: str, content: Any) -> str:
        content.seek(0)
        with _failures_explained(name):
            if content.size <= PART_BYTES:
                self._client.put_object(**self._place(name), Body=content.read())
            else:
                self._client.upload_fileobj(content, **self._place(name), Config=_TRANSFERS)
        return name

    def _open(self, name: str, mode: str = "rb") -> File:
        return File(io.BufferedReader(_Object(self._client, self._place(name), self.size(name))))

    def size(self, name: str) -> int:
        with _failures_explained(name):
            return int(self._client.head_object(**self._place(name))["ContentLength"])

    def delete(self, name: str) -> None:
        with _failures_explained(name):
            self._client.delete_object(**self._place(name))

    def remove_drafts(self, in_use: Callable[[str], bool]) -> None:
        """The parts that a killed process had sent. A bucket keeps them, though it lists no object."""
        place = self._place("v1/")
        with _failures_explained(place["Key"]):
            listing = self._client.get_paginator("list_multipart_uploads")
            for page in listing.paginate(Bucket=self._bucket, Prefix=place["Key"]):
                for draft in page.get("Uploads", []):
                    if not in_use(draft["Key"].rpartition("/")[2]):
                        self._client.abort_multipart_upload(
                            Bucket=self._bucket, Key=draft["Key"], UploadId=draft["UploadId"]
                        )
