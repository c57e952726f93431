"""A manager imports an image for their tenant, from a registry on loopback."""

import json
import os
import tarfile

import pytest

from runtimes.base.pinning import blobs_pinned
from runtimes.images.image_store import ImageStore
from runtimes.images.tenant_images import TenantImage
from tests.client import eventually, refusal
from tests.images.making import busybox, entry, folder, layer, link
from tests.images.registry import LOGIN, PASSWORD, USERNAME, Registry

MIB = 2**20
TINY = layer(entry("note", b"tiny"))


@pytest.fixture
def registry(stack):
    with Registry(stack) as registry:
        yield registry


@pytest.fixture
def new_manager(stack, registry):
    def make(allowed=True, **fields):
        client = stack.member(stack.tenant(**fields), "manager")
        client.rules = registry.allow(client.tenant) if allowed else []
        return client

    return make


@pytest.fixture
def manager(new_manager):
    return new_manager()


def imported(client, source, name="tools", **fields):
    return client.ok("POST", "/images", name=name, source=source, wait_seconds=100, **fields)


def ended(client, image):
    return client.ok("GET", f"/images/{image['id']}?wait_seconds=100")


def stalled(client, registry, **fields):
    registry.sending.clear()
    registry.may_finish.clear()
    image = client.ok("POST", "/images", name="slow", source=registry.push(TINY), wait_seconds=0.1, **fields)
    assert registry.sending.wait(60)
    return image


def add_login(client, *servers):
    hosts = [server.authority for server in servers]
    client.ok(
        "POST", "/credentials", name="login", env="LOGIN", hosts=hosts, username=USERNAME, secret=PASSWORD
    )


def charged(stack, client):
    return stack.operator.ok("GET", f"/tenants/{client.tenant}")["usage"]["image_bytes"]


def stored(stack, image):
    return ImageStore(stack.layout.images).by_digest(image["digest"])


def work_folder(stack, image):
    return stack.layout.images / f"images/import-{image['id'].replace('-', '')}"


def greeter(word):
    return layer(entry("bin/greet", f"#!/bin/sh\necho {word} $NAME".encode()))


def test_a_private_image_runs_and_outlasts_its_name(stack, manager, registry):
    registry.private = True
    add_login(manager, registry.api, registry.auth)
    first = imported(
        manager, registry.push(busybox(), greeter("hello"), env=["NAME=you"]), credential="login"
    )
    assert (first["state"], first["error"], first["tenant"]) == ("ready", None, manager.tenant)
    assert first["manifest_digest"] in registry.content
    assert set(registry.auth.authorizations()) == {LOGIN}
    assert LOGIN not in registry.api.authorizations()
    assert set(registry.blobs.authorizations()) == {None}
    assert charged(stack, manager) == first["size_bytes"] > len(busybox()) // 2

    member = stack.member(manager.tenant)
    session = member.session(image="tools")
    assert session.sh("greet") == "hello you"
    session.suspend()
    checkpoint = session.ok("POST", "/checkpoints")
    assert refusal(member.post("/images", json={"name": "a", "source": first["source"]}))[0] == 403
    assert refusal(member.delete("/images/tools"))[0] == 403

    second = imported(manager, registry.push(busybox(), greeter("again")), credential="login")
    assert [each["id"] for each in member.ok("GET", "/images")["items"] if each["tenant"]] == [second["id"]]
    manager.ok("DELETE", "/images/tools")
    eventually(lambda: charged(stack, manager) == first["size_bytes"])
    assert stored(stack, second) is None
    assert refusal(member.post("/sessions", json={"image": first["digest"]}))[0] == 422
    assert session.sh("greet") == "hello you"
    copy = member.session(checkpoint=checkpoint["id"])
    session.ok("DELETE")
    assert copy.sh("greet") == "hello you"
    copy.ok("DELETE")
    eventually(lambda: charged(stack, manager) == 0)
    assert stored(stack, first) is None

    events = manager.ok("GET", "/events?limit=500")["items"]
    assert {"image_import_started", "image_imported", "image_deleted"} <= {each["kind"] for each in events}
    for text in (stack.log, json.dumps(events)):
        assert PASSWORD not in text
        assert LOGIN.split()[1] not in text


def test_an_image_is_its_tenants_alone(stack, new_manager, registry):
    ours, theirs = new_manager(), new_manager()
    source = registry.push(busybox())
    image = imported(ours, source)
    assert image["digest"] not in theirs.get("/images").text
    for reference in (image["name"], image["digest"], image["id"]):
        assert theirs.get(f"/images/{reference}").status_code == 404
        assert theirs.delete(f"/images/{reference}").status_code == 404
        refused = theirs.post("/sessions", json={"image": reference})
        assert refused.status_code == 422
        assert "tools" not in refused.json()["detail"].partition("Choose from")[2]
    assert ours.post("/images", json={"name": "default", "source": source}).json()["field"] == "name"

    twin, again = imported(theirs, source), imported(ours, source)
    assert again["digest"] == image["digest"] != twin["digest"]
    eventually(lambda: charged(stack, ours) == image["size_bytes"])
    assert stored(stack, image)

    assert image["digest"] in stack.operator.get(f"/images?tenant={ours.tenant}").text
    stack.operator.ok("PATCH", f"/images/{image['digest']}", revoked=True)
    assert ours.ok("GET", "/images/tools")["revoked"]
    assert refusal(ours.post("/sessions", json={"image": "tools"})) == (403, "image_revoked")
    assert theirs.session(image="tools").get()["image_digest"] == twin["digest"]

    with blobs_pinned(stack.layout):
        stack.operator.ok("DELETE", f"/tenants/{ours.tenant}")
        assert not TenantImage(stack.layout, again["id"].replace("-", "")).erase()
        assert stored(stack, image)
    eventually(lambda: stored(stack, image) is None)
    assert stored(stack, twin)


def test_a_class_without_root_runs_no_imported_image(stack, new_manager, registry):
    name = stack.runtime_class()
    manager = new_manager(runtime_classes=[name], quota={"max_running": 1})
    imported(manager, registry.push(TINY))
    manager.session()
    earlier = manager.ok("POST", "/sessions", image="tools", wait_seconds=0)["id"]
    manager.ok("POST", f"/sessions/{earlier}/suspend")
    stack.operator.ok("PATCH", f"/runtime-classes/{name}", allow_root=False, force=True)
    assert refusal(manager.post(f"/sessions/{earlier}/resume")) == (403, "image_not_allowed")
    assert refusal(manager.post("/sessions", json={"image": "tools"})) == (403, "image_not_allowed")


def test_each_host_needs_a_rule_and_the_denial_names_it(stack, new_manager, registry):
    manager, source = new_manager(allowed=False), registry.push(TINY)
    refused = manager.post("/images", json={"name": "tools", "source": source})
    assert refusal(refused) == (403, "no_rule")
    assert registry.api.authority in refused.json()["detail"]

    manager.ok("POST", "/egress-rules", host=registry.api.host, port=registry.api.port)
    for server, code in zip(registry.servers, ("private_address", "no_rule", "no_rule"), strict=True):
        error = imported(manager, source)["error"]
        assert (error["code"], error["host"]) == (code, server.authority)
        assert server.seen == []
        registry.allow(manager.tenant, server)
    assert imported(manager, source)["state"] == "ready"
    assert [each["state"] for each in manager.ok("GET", "/images")["items"] if each["tenant"]] == ["ready"]


def test_an_import_keeps_to_the_paths_of_a_rule(stack, new_manager, registry):
    manager, source = new_manager(allowed=False), registry.push(TINY)
    registry.allow(manager.tenant, *registry.servers[1:])
    rule = {"host": registry.api.host, "port": registry.api.port, "private": True, "methods": ["GET"]}
    stack.operator.ok("POST", f"/egress-rules?tenant={manager.tenant}", paths=["/v2/other/**"], **rule)
    assert (imported(manager, source)["error"]["code"], registry.api.seen) == ("not_permitted", [])
    stack.operator.ok("POST", f"/egress-rules?tenant={manager.tenant}", paths=["/v2/**"], **rule)
    assert imported(manager, source)["state"] == "ready"


def test_a_credential_goes_only_to_its_own_hosts(stack, manager, registry):
    registry.private, body = True, {"name": "tools", "source": registry.push(TINY), "credential": "login"}
    add_login(stack.member(manager.tenant), *registry.servers)
    assert "no credential" in manager.post("/images", json=body).json()["detail"]
    # Any registry could otherwise have a token made for itself.
    add_login(manager, registry.auth)
    assert registry.api.authority in manager.post("/images", json=body).json()["detail"]

    manager.ok("PATCH", "/credentials/login", hosts=[registry.api.authority], secret=PASSWORD)
    error = imported(manager, **body)["error"]
    assert (error["code"], error["host"]) == ("credential_host", registry.auth.authority)
    assert registry.auth.seen == []

    hosts = [server.authority for server in registry.servers]
    manager.ok("PATCH", "/credentials/login", hosts=hosts, secret="wrong")
    error = imported(manager, **body)["error"]
    assert error["code"] == "registry_refused"
    assert registry.auth.authorizations()[0].split()[1] not in error["detail"]


def test_a_bad_image_fails_with_its_cause_and_leaves_nothing(stack, new_manager, registry):
    def altered(change):
        descriptor = registry.manifest(layer(entry("note", os.urandom(8))))
        manifest = json.loads(registry.content[descriptor["digest"]])
        blob = manifest["layers"][0]["digest"]
        registry.content[blob] = change(registry.content[blob])
        return registry.tag(manifest)

    pinned = registry.manifest(TINY)["digest"]
    registry.content[pinned] += b" "
    config = registry.add("config.v1+json", {})
    deep = "/".join(["d" * 200] * 9)
    cases = {
        "does not have the image": registry.source("missing"),
        "manifest does not match its digest": registry.source(pinned),
        "is missing, or does not match its digest": altered(lambda blob: blob[:-1] + b"?"),
        "sent more than": altered(lambda blob: blob + b"?"),
        "not an OCI image": registry.tag({"config": config | {"digest": "sha256:../../manifest.json"}}),
        "no version for linux": registry.tag({"manifests": [registry.manifest(architecture="s390x")]}),
        "more than 256 layers": registry.tag({"config": config, "layers": [config] * 257}),
        "more than 16384 MB": registry.tag({"config": config | {"size": 2**40}}),
        "`..` in it": registry.push(layer(entry("../outside"))),
        "more than 2048 bytes": registry.push(
            layer(folder(deep), link("short", deep), entry(f"short/{deep}"))
        ),
        "File name too long": registry.push(layer(entry("n" * 300))),
    }
    # One is small until it is unpacked, and the other's empty folders each take a block.
    bombs = [layer(entry("zeros", bytes(8 * MIB))), layer(*(folder(f"{n}/a/b/c") for n in range(300)))]
    manager = new_manager(quota={"storage_mb": 4})
    for cause, source in [*cases.items(), *(("quota has", registry.push(bomb)) for bomb in bombs)]:
        image = imported(manager, source)
        assert image["state"] == "failed", cause
        assert cause in image["error"]["detail"]
        assert charged(stack, manager) == 0
        assert not work_folder(stack, image).exists()


def test_nothing_dangerous_reaches_the_store(stack, manager, registry, tmp_path):
    attributes = {"SCHILY.xattr.trusted.overlay.redirect": "/etc", "SCHILY.xattr.security.capability": "x"}
    hostile = layer(
        entry("setuid", b"x", mode=0o6755, pax_headers=attributes),
        entry("device", kind=tarfile.CHRTYPE),
        link("etc", tmp_path),
        entry("etc/planted"),
    )
    root = stored(stack, imported(manager, registry.push(hostile))).rootfs
    assert (root / "setuid").stat().st_mode & 0o7777 == 0o755
    assert not {name for name in os.listxattr(root / "setuid") if "overlay" in name or "capability" in name}
    assert not os.path.lexists(root / "device")
    assert (root / tmp_path.relative_to("/") / "planted").exists()
    assert not list(tmp_path.iterdir())


def test_an_import_ends_with_its_authority_and_holds_up_no_other(stack, new_manager, registry):
    managers = [new_manager() for _ in range(4)]
    no_rule, no_login, demoted, deleting = managers
    add_login(no_login, registry.api, registry.auth)
    images = [stalled(each, registry, credential="login" if each is no_login else None) for each in managers]
    eventually(lambda: deleting.ok("GET", "/images/slow")["progress"]["downloaded_bytes"] == 10)
    assert charged(stack, deleting) > 0
    second = deleting.post("/images", json={"name": "other", "source": images[0]["source"]})
    assert refusal(second) == (409, "import_under_way")
    with Registry(stack) as quick:
        quick.allow((neighbour := new_manager(allowed=False)).tenant)
        assert imported(neighbour, quick.push(TINY))["state"] == "ready"

    stack.operator.ok("DELETE", f"/egress-rules/{no_rule.rules[2]['id']}")
    no_login.ok("DELETE", "/credentials/login")
    stack.member(demoted.tenant, "manager")
    stack.operator.ok("PATCH", f"/tenants/{demoted.tenant}/members/{demoted.username}", role="member")
    deleting.ok("DELETE", "/images/slow")
    codes = [ended(*each)["error"]["code"] for each in zip(managers[:3], images, strict=False)]
    assert codes == ["no_rule", "credential_withdrawn", "access_withdrawn"]
    eventually(lambda: not any(work_folder(stack, image).exists() for image in images))


def test_an_import_survives_a_killed_node(stack, manager, registry):
    image = stalled(manager, registry)
    stack.kill("node")
    registry.may_finish.set()
    image = ended(manager, image)
    assert (stored(stack, image).rootfs / "note").read_text() == "tiny"
    assert not work_folder(stack, image).exists()
