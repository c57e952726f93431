"""The gateway's CA and the images are the installation's. Here each node has a store of its own."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from msgspec import structs

from runtimes.drivers.microvm import disks
from runtimes.images import sharing
from runtimes.images.default_image import RECIPE
from runtimes.images.digest_store import write_manifest
from runtimes.images.image_store import ImageStore, measure_tree
from runtimes.protocol.bucket import Bucket, StateRef
from runtimes.protocol.errors import NodeError
from tests import builds
from tests.client import eventually, refusal
from tests.egress.support import BEARER, CURL, add_credential
from tests.images.conftest import skopeo  # noqa: F401
from tests.images.making import busybox, entry, layer, oci_layout
from tests.images.registry import Registry
from tests.images.test_first_use import ask_for_dev, dev_image, index  # noqa: F401
from tests.scale.services import PASSWORD
from tests.scale.spread import make_keys
from tests.servers import Server
from tests.stack import free_port, shared_store

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

# It reads the CA once, as it starts.
CLIENT = """
import os, ssl, sys, urllib.request
context = ssl.create_default_context()
request = urllib.request.Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["API_KEY"]})
print("loaded", flush=True)
for line in sys.stdin:
    print(line.strip(), "got", urllib.request.urlopen(request, context=context).status, flush=True)
"""


@pytest.fixture
def new_store():
    """Its default image has the shared one's files, under a digest of its own, as if it were built there."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as parent:

        def make(*, with_default=True):
            root, build = Path(tempfile.mkdtemp(dir=parent)), builds.current().binary.parent
            shutil.copytree(build, root / build.relative_to(shared_store()))
            if with_default:
                borrowed, digest = ImageStore(shared_store()), f"sha256:{uuid.uuid4().hex * 2}"
                (place := ImageStore(root).entries.entry(digest)).mkdir(parents=True)
                subprocess.run(["cp", "-al", borrowed.named("default").rootfs, place], check=True)
                write_manifest(place / "manifest.json", digest=digest, name="default", size_bytes=1)
                write_manifest(place.with_name("default.name.json"), digest=digest, recipe=RECIPE)
            return ImageStore(root)

        yield make


def join(fleet, name, store, packages=None):
    machine = fleet.machine(name, IMAGES=store.root)
    if packages:
        machine.let_reach(packages.port)
        machine.env = {name: value for name, value in machine.env.items() if not name.startswith("PIP_")}
        machine.env |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_DEFAULT_TIMEOUT": "600"}
        machine.env["PIP_INDEX_URL"] = f"http://127.0.0.1:{packages.port}/simple"
    machine.start()
    fleet.add(machine)
    return machine


def digests(client):
    return {each["name"]: each["digest"] for each in client.ok("GET", "/images")["items"]}


def greeter(word):
    return layer(entry("bin/greet", f"#!/bin/sh\necho {word}".encode()))


def test_nodes_with_stores_of_their_own_share_one_ca_and_one_set_of_images(
    skopeo,  # noqa: F811
    new_fleet,
    new_store,
    index,  # noqa: F811
    tmp_path,
):
    store_a, store_b = new_store(), new_store()
    default, own_of_b = store_a.named("default").digest, store_b.named("default").digest
    with new_fleet(names=()) as fleet, Server() as api, Registry(fleet) as registry:
        operator, a = fleet.operator, join(fleet, "a", store_a, index)
        manager = fleet.member(fleet.tenant(), "manager")

        def imported_on(machine, word, name="tools"):
            source = oci_layout(tmp_path / word, busybox(), greeter(word))
            return json.loads(machine.cli("image", "import", name, source, "--json"))["digest"]

        # A node that joins changes no name, and takes the installation's default image.
        b = join(fleet, "b", store_b, index)
        fleet.allow(manager.tenant, api), registry.allow(manager.tenant)
        eventually(lambda: store_b.named("default").digest == default, 180)
        assert digests(manager)["default"] == default != own_of_b

        operator.ok("POST", "/nodes/b/cordon")
        add_credential(manager, api)
        sleeper = manager.session(credentials=["key"])
        terminal = sleeper.terminal(command=shlex.join(["python3", "-c", CLIENT, api.url]))
        terminal.shows("loaded")
        sleeper.suspend()

        # The later command wins, whichever node it ran on.
        first = imported_on(a, "first")
        eventually(lambda: digests(manager).get("tools") == first, 60)
        second = imported_on(b, "second")
        eventually(lambda: digests(manager)["tools"] == second, 60)
        user = manager.session(image="tools")
        assert (user.get()["node"], user.sh("greet")) == ("a", "second")
        user.ok("DELETE")
        a.cli("image", "rm", "tools")
        eventually(lambda: "tools" not in digests(manager) and not store_b.named("tools"))
        assert refusal(manager.post("/sessions", json={"image": "tools"})) == (422, "invalid")
        events = operator.ok("GET", "/events?kind=image_name_set")["items"]
        assert sorted(each["detail"]["digest"] for each in events) == sorted([default, first, second])

        source = registry.push(busybox(), greeter("mine"))
        mine = manager.ok("POST", "/images", name="mine", source=source, wait_seconds=100)
        assert (mine["state"], bool(store_b.by_digest(mine["digest"]))) == ("ready", False)
        sleeper.until(120, in_bucket=True)
        registry.sending.clear(), registry.may_finish.clear()
        slow = manager.ok("POST", "/images", name="slow", source=registry.push(busybox()), wait_seconds=0.1)
        assert registry.sending.wait(60)
        waiting = ask_for_dev(manager)
        eventually(lambda: len(index.seen) == 1, 60)

        a.destroy()
        shutil.rmtree(store_a.root)
        registry.may_finish.set()
        assert digests(manager)["default"] == default
        operator.ok("POST", "/nodes/b/uncordon")
        fleet.until_node("a", "lost")

        woken = sleeper.ok("POST", "/resume", wait_seconds=100)
        assert (woken["node"], woken["last_resume"]["memory"]) == ("b", True)
        terminal.type("woken\r")
        terminal.shows("woken got 200")
        assert api.authorizations() == [BEARER]
        assert manager.ok("GET", f"/images/{slow['id']}?wait_seconds=100")["state"] == "ready"

        eventually(lambda: len(index.seen) == 2, 60)
        assert dev_image(manager)["state"] == "building"
        imported_on(b, "built", name="dev")
        waiting.until(100, state="running")
        assert waiting.sh("greet") == "built"

        # A deleted image leaves the bucket, and the node that had only fetched it.
        user = manager.session(image="mine")
        assert user.sh("greet") == "mine"
        with psycopg.connect(fleet.database_url) as database:
            query = "SELECT stored_id FROM sandboxes_sharedentry WHERE digest = %s AND tenant_id IS NOT NULL"
            (state,) = database.execute(query, [mine["digest"]]).fetchone()

        def objects():
            return [key for key in fleet.bucket.keys(fleet.prefix) if state.hex in key]

        assert objects()
        user.ok("DELETE")
        manager.ok("DELETE", "/images/mine")
        eventually(lambda: not (objects() or store_b.by_digest(mine["digest"])), 120)

        # A node that has run sessions under another CA tells them.
        b.kill()
        (b.layout.node / "gateway-ca-v1.pem").unlink()
        b.start()
        eventually(lambda: sleeper.events("gateway_ca_changed"), 60)
        done = sleeper.run(f"{CURL} {api.url}")
        assert (done["exit_code"], [each["kind"] for each in done["notices"]]) == (0, ["gateway_ca_changed"])


def test_a_new_node_of_a_pool_fetches_the_default_image_and_builds_none(new_fleet, new_store, tmp_path):
    port, listing, empty = free_port(), tmp_path / "pool", new_store(with_default=False)
    fleet = new_fleet(names=(), NODE_POOL=f"tls://pool.example.com:{port}")
    listing.write_text("")
    fleet.env["TEST_POOL_FILE"] = str(listing)
    with fleet:
        operator, first = fleet.operator, join(fleet, "first", new_store())
        default = eventually(lambda: operator.get("/images").is_success and digests(operator).get("default"))
        sleeper = fleet.member(fleet.tenant()).session()
        sleeper.sh("echo kept > /tmp/note")
        sleeper.suspend()
        sleeper.until(120, in_bucket=True)
        first.destroy()

        # It reaches no mirror, so it could not build one.
        certificates = make_keys(fleet.keys, "pool.example.com", "--add") / "nodes/pool.example.com"
        pod = fleet.machine("pod-0", NODE_CERTS=certificates, IMAGES=empty.root, IMAGE_WAIT_SECONDS=100)
        with closing(pod.listen_at(("127.0.0.2", port))):
            listing.write_text("127.0.0.2")
            pod.start()
            assert empty.named("default").digest == default
            eventually(lambda: operator.get("/nodes/pod-0").is_success and fleet.node("pod-0")["builds"], 60)
            assert sleeper.sh("cat /tmp/note") == "kept"
            assert sleeper.get()["node"] == "pod-0"


def test_an_entry_arrives_exact_or_not_at_all(object_store, tmp_path):
    here, there = ImageStore(tmp_path / "here"), ImageStore(tmp_path / "there")
    digest = "sha256:" + "1" * 64
    (rootfs := here.entries.entry(digest) / "rootfs").mkdir(parents=True)
    write_manifest(rootfs.with_name("manifest.json"), name="", size_bytes=1)
    (program := rootfs / os.fsdecode(b"-\xff\n")).write_bytes(os.urandom(3 * 2**20))
    os.chown(program, 1000, 5), program.chmod(0o4750), os.utime(program, ns=(1, 1_234_567_890_123_456_789))
    (rootfs / "again").hardlink_to(program), (rootfs / "out").symlink_to("/etc")
    disk = disks.of_image(rootfs)
    endpoint = f"http://{object_store.host}:{object_store.port}"
    bucket = Bucket("stockade", "entries/", endpoint, None, "key", PASSWORD)
    image, of_disk = (StateRef(bucket, uuid.uuid4(), os.urandom(32)) for _ in range(2))
    sharing.upload(here.root, digest, image, lambda: None)
    sharing.upload(here.root, disk_digest := disks.digest_in(here.root, disk), of_disk, lambda: None)

    for wrong in (of_disk, structs.replace(image, key=bytes(32)), structs.replace(image, id=uuid.uuid4())):
        with pytest.raises(NodeError):
            sharing.download(there.root, digest, wrong, lambda: None)
        assert not sharing.find(there.root, digest)
        assert not list(there.root.rglob("draft-*"))

    sharing.download(there.root, digest, image, lambda: None)
    fetched = there.by_digest(digest).rootfs
    assert measure_tree(fetched) == measure_tree(rootfs)
    assert (fetched / "again").stat().st_mtime_ns == program.stat().st_mtime_ns
    assert sorted(os.listdir(fetched.parent)) == ["manifest.json", "rootfs"]
    sharing.download(there.root, disk_digest, of_disk, lambda: None)
    assert disks.by_digest(there.root, disk_digest).read_bytes() == disk.read_bytes()
