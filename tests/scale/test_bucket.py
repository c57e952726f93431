"""Uploads and artifacts in a real S3-compatible server."""

import hashlib
import io
import random
import zipfile

import pytest

from tests.client import refusal
from tests.scale.spread import Spread

pytestmark = [pytest.mark.soak, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def installation(postgres, redis, object_store):
    with Spread(postgres, redis, STORAGE_URL=object_store.url("own/blobs")) as running:
        yield running


def test_what_one_web_process_stores_another_serves(stack, object_store):
    owner, large = (
        stack.member(stack.tenant(self_review=True), "manager"),
        random.Random(1).randbytes(40 * 2**20),
    )
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in {
            "large": large,
            "empty": b"",
            **{f"small/{n}": b"%d" % n for n in range(300)},
        }.items():
            archive.writestr(name, content)
    upload = owner.post("/uploads?name=all.zip&unpack=true", content=packed.getvalue()).json()
    with stack.another("web") as web:
        other = web.client(owner)
        session = other.session(inputs=[upload["id"]])
        session.sh("cp -r /input/* /output; (echo; cat /input/large) > /output/new")
        publication = session.publish()
        artifacts = {each["path"]: each for each in publication["artifacts"]}
        other.review("approve", *artifacts.values()).raise_for_status()
    assert (len(artifacts), len(object_store.keys("own/blobs"))) == (303, 303)
    assert artifacts["large"]["sha256"] == hashlib.sha256(large).hexdigest()
    for path, content in {"new": b"\n" + large, "empty": b"", "small/7": b"7"}.items():
        assert owner.get(f"/artifacts/{artifacts[path]['id']}/content").content == content
    part = owner.get(
        f"/artifacts/{artifacts['large']['id']}/content", headers={"Range": "bytes=30000000-30000009"}
    )
    assert (part.status_code, part.content) == (206, large[30_000_000:30_000_010])
    assert not stack.layout.blobs.exists()


def test_while_the_bucket_is_away_uploads_are_refused_and_publications_wait(owner, session, object_store):
    session.sh("echo made > /output/file")
    object_store.stop()
    try:
        assert refusal(owner.post("/uploads?name=a", content=b"a")) == (503, "storage_unavailable")
        waiting = session.ok("POST", "/publications", wait_seconds=10)
        assert waiting["state"] == "importing"
    finally:
        object_store.start()
    assert owner.ok("GET", f"/publications/{waiting['id']}?wait_seconds=100")["state"] == "done"
