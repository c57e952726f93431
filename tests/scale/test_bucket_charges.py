"""Charging and erasing, again on PostgreSQL and a real S3-compatible server."""

# ruff: noqa: F403, F405
import pytest

from tests.content.test_charges import *
from tests.scale.spread import Spread

pytestmark = [pytest.mark.soak, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def installation(postgres, redis, object_store):
    with Spread(postgres, redis, STORAGE_URL=object_store.url("blobs")) as running:
        running.bucket = object_store
        yield running


def test_a_killed_process_leaves_no_charge_and_no_parts(stack, owner, object_store):
    def drafts():
        return object_store.client.list_multipart_uploads(Bucket="stockade").get("Uploads", [])

    object_store.client.create_multipart_upload(Bucket="stockade", Key=f"blobs/v1/1/00/{'0' * 64}")
    assert drafts()
    with begin_upload(stack, owner, "Content-Length: 1000", b"start"):
        eventually(lambda: usage(stack, owner)["temporary_bytes"] == 1000)
        stack.kill("web")
    eventually(lambda: not drafts() and not usage(stack, owner)["temporary_bytes"], 120)
