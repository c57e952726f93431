"""A state's objects in the bucket. Every call blocks, and fails with a NodeError."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any
from uuid import UUID

from runtimes.protocol.bucket import Bucket
from runtimes.protocol.errors import NodeError

FOLDER, MANIFEST = "states/v1/", "manifest"
CONNECTIONS = 64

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


def _folder(bucket: Bucket, state: UUID) -> str:
    return f"{bucket.prefix}{FOLDER}{state.hex}/"


def put(bucket: Bucket, state: UUID, name: str, data: bytes) -> None:
    with _calling(bucket) as client:
        client.put_object(Bucket=bucket.name, Key=_folder(bucket, state) + name, Body=data)


def get(bucket: Bucket, state: UUID, name: str, length: int, offset: int = 0) -> bytes:
    """Less than `length` if the object ends first."""
    key, span = _folder(bucket, state) + name, f"bytes={offset}-{offset + length - 1}"
    with _calling(bucket) as client:
        body = client.get_object(Bucket=bucket.name, Key=key, Range=span)["Body"]
        with suppress(NodeError), _calling(bucket):
            return body.read()
        # boto3 repeats no request whose answer broke off, and one would undo a fetch of many gigabytes.
        return client.get_object(Bucket=bucket.name, Key=key, Range=span)["Body"].read()


def sizes(bucket: Bucket, state: UUID) -> dict[str, int]:
    """Of its objects, by name. The manifest is last, as it must be in a copy."""
    folder = _folder(bucket, state)
    with _calling(bucket) as client:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket.name, Prefix=folder)
        found = {
            each["Key"][len(folder) :]: each["Size"] for page in pages for each in page.get("Contents", [])
        }
    return dict(sorted(found.items(), key=lambda each: each[0] == MANIFEST))


def erase(bucket: Bucket, state: UUID) -> None:
    """Safe to repeat. The manifest goes first, so that what is left never passes for a whole state."""
    for name in reversed(sizes(bucket, state)):
        # One at a time: deleting many takes a checksum that some stores refuse.
        with _calling(bucket) as client:
            client.delete_object(Bucket=bucket.name, Key=_folder(bucket, state) + name)
