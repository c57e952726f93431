"""Objects, by their names below the bucket's prefix. Every call blocks, and fails with a NodeError."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import IO, Any
from uuid import UUID

from runtimes.protocol.bucket import Bucket
from runtimes.protocol.errors import NodeError

FOLDER, MANIFEST = "states/v1/", "manifest"
CONNECTIONS = 64
PART_BYTES = 16 * 1024 * 1024

log = logging.getLogger(__name__)
_making_client = threading.Lock()


def new_client(**options: str | None) -> Any:
    # Here, since an installation without a bucket need not have them.
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=5,
        read_timeout=30,
        retries={"mode": "standard"},
        max_pool_connections=CONNECTIONS,
        # Many stores that are not Amazon's refuse the trailing checksums that boto3 would send.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config, **options)


@lru_cache(4)
def _client_of(bucket: Bucket) -> Any:
    return new_client(
        endpoint_url=bucket.endpoint,
        region_name=bucket.region,
        aws_access_key_id=bucket.access_key,
        aws_secret_access_key=bucket.secret_key,
    )


@contextmanager
def _calling(bucket: Bucket) -> Iterator[Any]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        with _making_client:
            client = _client_of(bucket)
        yield client
    except ImportError:
        raise NodeError("storage_unavailable", "A bucket needs boto3. Install stockade[scale].") from None
    except (BotoCoreError, ClientError) as error:
        code = error.response["Error"].get("Code") if isinstance(error, ClientError) else type(error).__name__
        if code in ("404", "NoSuchKey"):
            raise NodeError("state_missing", "An object of the stored state is not in the bucket.") from None
        if code == "InvalidRange":
            raise NodeError("state_damaged", "An object of the stored state has been cut short.") from None
        # Only the log may name the bucket and its address.
        log.warning("The object store failed: %s", error)
        detail = f"The object store failed ({code}). Try again, or ask the operator."
        raise NodeError("storage_unavailable", detail) from None


def write(bucket: Bucket, name: str, data: bytes) -> None:
    with _calling(bucket) as client:
        client.put_object(Bucket=bucket.name, Key=bucket.prefix + name, Body=data)


def read(bucket: Bucket, name: str, length: int, offset: int = 0) -> bytes:
    """Less than `length` if the object ends first."""
    key, span = bucket.prefix + name, f"bytes={offset}-{offset + length - 1}"
    with _calling(bucket) as client:
        body = client.get_object(Bucket=bucket.name, Key=key, Range=span)["Body"]
        with suppress(NodeError), _calling(bucket):
            return body.read()
        # boto3 repeats no request whose answer broke off, and one would undo a fetch of many gigabytes.
        return client.get_object(Bucket=bucket.name, Key=key, Range=span)["Body"].read()


def upload(bucket: Bucket, name: str, content: IO[bytes]) -> None:
    """Of any size, a part at a time. It only reads `content`, and never seeks in it."""
    with _calling(bucket) as client:
        from boto3.s3.transfer import TransferConfig

        parts = TransferConfig(PART_BYTES, multipart_chunksize=PART_BYTES, use_threads=False)
        client.upload_fileobj(
            SimpleNamespace(read=content.read), bucket.name, bucket.prefix + name, Config=parts
        )


def download(bucket: Bucket, name: str, file: IO[bytes]) -> None:
    with _calling(bucket) as client:
        client.download_fileobj(bucket.name, bucket.prefix + name, file)


def listing(bucket: Bucket, start: str) -> Iterator[tuple[str, int]]:
    """The name and size of each object whose name starts so."""
    with _calling(bucket) as client:
        paginator = client.get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=bucket.name, Prefix=bucket.prefix + start):
            for each in page.get("Contents", []):
                yield each["Key"].removeprefix(bucket.prefix), each["Size"]


def delete(bucket: Bucket, name: str) -> None:
    with _calling(bucket) as client:
        client.delete_object(Bucket=bucket.name, Key=bucket.prefix + name)


def folder_of(state: UUID) -> str:
    return f"{FOLDER}{state.hex}/"


def put(bucket: Bucket, state: UUID, name: str, data: bytes) -> None:
    write(bucket, folder_of(state) + name, data)


def get(bucket: Bucket, state: UUID, name: str, length: int, offset: int = 0) -> bytes:
    return read(bucket, folder_of(state) + name, length, offset)


def sizes(bucket: Bucket, state: UUID) -> dict[str, int]:
    """Of its objects, by name. The manifest is last, as it must be in a copy."""
    found = [(name.removeprefix(folder_of(state)), size) for name, size in listing(bucket, folder_of(state))]
    return dict(sorted(found, key=lambda each: each[0] == MANIFEST))


def erase(bucket: Bucket, state: UUID) -> None:
    """Safe to repeat. The manifest goes first, so that what is left never passes for a whole state."""
    for name in reversed(sizes(bucket, state)):
        # One at a time: deleting many takes a checksum that some stores refuse.
        delete(bucket, folder_of(state) + name)
