"""Docker inside a microVM. Whatever boots one runs only with --full."""

import json
import lzma
from functools import partial
from types import SimpleNamespace

import pytest

from runtimes.base.tools import SetupError
from runtimes.drivers.microvm import builds
from runtimes.guest import docker_runc
from runtimes.images.digest_store import write_manifest
from runtimes.images.image_store import ImageStore
from sessions.catalog import runtime_classes
from sessions.core.actors import SYSTEM
from sessions.core.errors import Invalid
from tests.client import eventually
from tests.egress.support import BEARER, CURL, SECRET, add_credential
from tests.images.making import busybox
from tests.images.registry import Registry
from tests.servers import Server
from tests.stack import Stack, shared_store

# Emulation is slow.
SECONDS = 600
# With these mounts, a container has the session's curl and Python.
BORROWING = "-v /usr:/usr:ro -v /usr/lib:/lib:ro -v /usr/lib64:/lib64:ro"


def test_modules_are_loaded_after_those_that_they_depend_on(tmp_path):
    found = {}
    for name, depends in {
        "nat": "conn_track,built-in",
        "conn_track": "de-frag",
        "de_frag": "",
        "x": "",
    }.items():
        found[name] = tmp_path / f"{name}.ko.xz"
        found[name].write_bytes(lzma.compress(f"\0softdepends=x\0depends={depends}\0".encode()))
    assert list(builds.in_loading_order(["nat", "de_frag", "absent"], found)) == [
        "de_frag",
        "conn_track",
        "nat",
    ]


def test_a_container_gets_the_gateway_unless_it_has_its_own_variables(tmp_path):
    (tmp_path / "half-made").mkdir()
    for name, network, aliases in [("project_db_1", "project", ["db"]), ("alone", "bridge", None)]:
        settings = {"Name": f"/{name}", "NetworkSettings": {"Networks": {network: {"Aliases": aliases}}}}
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.v2.json").write_text(json.dumps(settings))
    names = list(docker_runc.container_names(tmp_path))
    assert names == ["project_db_1", "db"]
    env = dict(
        each.split("=", 1) for each in docker_runc.environment(["HTTP_PROXY=", "PIP_CERT=/own"], names)
    )

    assert (env["HTTP_PROXY"], env["PIP_CERT"], env.get("http_proxy")) == ("", "/own", None)
    assert env["https_proxy"] == env["HTTPS_PROXY"] == "http://172.17.0.1:47128"
    assert {"localhost", "db", "project_db_1"} <= set(env["no_proxy"].split(","))
    assert env["SSL_CERT_FILE"] == "/dev/.stockade/ca-certificates.crt"


def test_the_option_is_refused_without_root(db, settings):
    settings.RUNTIMES = ["microvm"]
    on, off = ({"options": {"docker": choice}} for choice in ("on", "off"))
    create = partial(runtime_classes.create_class, driver="microvm", actor=SYSTEM)
    change = partial(runtime_classes.change_class, actor=SYSTEM)
    with_docker, without_root = create(name="a", **on), create(name="b", allow_root=False)
    assert without_root.options == {"docker": "off"}
    for attempt in (
        partial(create, name="c", allow_root=False, **on),
        partial(change, with_docker, allow_root=False),
        partial(change, without_root, **on),
    ):
        with pytest.raises(Invalid, match="must allow root"):
            attempt()
    assert change(without_root, allow_root=True, **on).options == {"docker": "on"}
    assert not change(with_docker, allow_root=False, **off).allow_root


def test_a_build_without_the_modules_is_kept_when_there_is_no_mirror(tmp_path, monkeypatch):
    def no_sources():
        raise SetupError("There is no mirror.")

    monkeypatch.setattr(builds, "host_sources", no_sources)
    store, digest, said = builds.BuildStore(tmp_path), f"sha256:{'0' * 64}", []
    with pytest.raises(SetupError):
        store.ensure_current(said.append)
    (files := store.pointer.with_name("0" * 64) / "files").mkdir(parents=True)
    write_manifest(files.with_name("manifest.json"), version="old")
    write_manifest(store.pointer, digest=digest)
    assert not store.ensure_current(said.append).runs_docker
    (files / builds.DOCKER_FOLDER).mkdir()
    assert store.ensure_current(said.append).runs_docker
    assert said == ["Keeping old, which cannot run Docker: There is no mirror."]


@pytest.fixture(scope="module")
def stack():
    with Stack(RUNTIMES="microvm", MICROVM_EMULATION=1, AGENT_TIMEOUT_SECONDS=120) as running:
        yield running
        assert "Traceback" not in running.log


def manager_of(stack, docker):
    name = stack.runtime_class("microvm", options={"docker": docker})
    return stack.member(stack.tenant(runtime_classes=[name]), "manager")


def run(session, command):
    started = session.start(command, timeout_seconds=SECONDS)
    return eventually(lambda: (now := session.wait(started))["state"] == "exited" and now, SECONDS)


def sh(session, command):
    done = run(session, command)
    assert done["exit_code"] == 0, done["stdout"] + done["stderr"]
    return done["stdout"].strip()


def fetch(session, port):
    with session.client.websocket(f"/ws/sessions/{session.id}/ports/{port}") as connection:
        connection.send(b"GET /page HTTP/1.0\r\n\r\n")
        return b"".join(connection).partition(b"\r\n\r\n")[2].decode().strip()


@pytest.mark.soak
@pytest.mark.timeout(SECONDS)
def test_an_image_with_no_engine_says_so_and_a_plain_class_has_no_trace_of_it(stack):
    look = "ls -d /run/docker.sock /var/lib/docker /sys/module/veth 2>/dev/null | wc -l"
    plain = manager_of(stack, "off").session(wait_seconds=100)
    assert (sh(plain, look), sh(plain, "wc -l </proc/modules")) == ("0", "7")
    plain.ok("DELETE")

    session = manager_of(stack, "on").session(wait_seconds=100)
    assert sh(session, look) == "3"
    assert "image has no Docker engine" in run(session, "docker ps")["stderr"]
    assert "image has no Docker engine" in sh(
        session, "curl -s --unix-socket /run/docker.sock localhost/info"
    )
    session.ok("DELETE")


@pytest.fixture(scope="module")
def servers(stack):
    with (
        Registry(stack) as registry,
        Server() as api,
        Server(name="plain", tls=False) as plain,
        Server(name="denied", tls=False) as denied,
    ):
        yield SimpleNamespace(registry=registry, api=api, plain=plain, denied=denied)


@pytest.fixture(scope="module")
def session(stack, servers):
    """It has pulled busybox, as `box`."""
    if not ImageStore(shared_store()).named("docker"):
        stack.cli("image", "build", "docker")
    owner, image = manager_of(stack, "on"), servers.registry.push_for_docker(busybox())
    servers.registry.allow(owner.tenant, *servers.registry.servers, servers.api, servers.plain)
    add_credential(owner, servers.api)
    made = owner.session(image="docker", credentials=["key"], limits={"disk_mb": 128}, wait_seconds=100)
    sh(made, f"docker pull {image} && docker tag {image} box")
    return made


@pytest.mark.soak
@pytest.mark.timeout(3 * SECONDS)
def test_containers_survive_suspension_and_their_data_is_on_the_volume(stack, session, servers):
    web = "--name server --memory 64m -p 8080:80 -v $PWD:/www:ro box httpd -f -h /www"
    sh(session, f"echo served >page; docker run -d {web}")
    sh(session, "until curl -so /dev/null localhost:8080; do sleep 1; done")
    assert fetch(session, 8080) == "served"

    before = sh(session, "pgrep -x httpd -o")
    session.suspend(wait_seconds=100)
    session.ok("POST", "/resume", wait_seconds=100)
    assert (fetch(session, 8080), sh(session, "pgrep -x httpd -o")) == ("served", before)
    inside = f"wget -qO- {servers.plain.url}/; cat /sys/fs/cgroup/memory.max"
    assert sh(session, f"docker exec server sh -c '{inside}'") == f"ok{64 * 2**20}"

    fill = "echo kept >/note; dd if=/dev/zero of=/fill bs=1M count=128; rm /fill"
    assert "No space left on device" in run(session, f"docker exec server sh -c '{fill}'")["stderr"]

    stack.kill_sandbox(session.id)
    session.until(state="suspended")
    session.ok("POST", "/resume", wait_seconds=100)
    assert sh(session, "docker cp server:/note - | tar -xO") == "kept"


@pytest.mark.soak
@pytest.mark.timeout(3 * SECONDS)
def test_pulls_and_containers_reach_allowed_hosts_and_each_other_only(session, servers):
    api, denied = servers.api, servers.denied
    pull = run(session, f"docker pull {denied.authority}/team/tools")
    assert pull["denied_hosts"] == [denied.host]
    assert denied.host in pull["stderr"].partition("Stockade: ")[2]
    # Nothing leads out but the proxy.
    assert sh(session, "ls /sys/class/net | grep -v ^veth").split() == ["docker0", "lo"]

    sh(session, "docker network create apps; docker run -d --name web --network apps box httpd -f -h /etc")
    # A credential's host is reached only by trusting the gateway's CA.
    script = f"env; {CURL} {api.url}/; curl -s {denied.url}/; curl -sS http://web/hosts"
    seen = sh(session, f"docker run --rm --network apps -e API_KEY {BORROWING} box sh -c '{script}'")
    assert (api.authorizations(), denied.seen) == ([BEARER], [])
    assert SECRET not in seen
    assert denied.host in seen.partition("Stockade: ")[2]
    assert "ip6-localhost" in seen


@pytest.mark.soak
@pytest.mark.timeout(3 * SECONDS)
@pytest.mark.parametrize("buildkit", [0, 1])
def test_a_build_uses_the_gateway_and_its_image_has_no_trace_of_that(session, servers, buildkit):
    dockerfile = f"FROM box\nRUN wget -qO /page{buildkit} {servers.plain.url}/\n"
    sh(session, f"printf '{dockerfile}' >Dockerfile; DOCKER_BUILDKIT={buildkit} docker build -t built .")
    assert sh(session, f"docker run --rm built cat /page{buildkit}") == "ok"
    assert "47128" not in sh(session, "docker inspect built && docker history --no-trunc built")
