"""What the Docker driver promises beyond the contract."""

import asyncio
import json
import random
import select
import socket
import ssl
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import docker
import pytest
import trustme

from runtimes.base import importer
from runtimes.base.errors import RuntimeFailure, Unsupported
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB
from runtimes.base.tools import SetupError
from runtimes.drivers.docker import containers, engine_info, host
from runtimes.drivers.docker.address import Address
from runtimes.drivers.docker.attach import Demultiplexer
from runtimes.drivers.docker.engine import Engine, streamed
from runtimes.drivers.docker.image_cache import ImageCache
from runtimes.drivers.docker.session_resources import installation_of
from runtimes.images.image_store import Image
from tests.client import Client, Session, eventually, refusal
from tests.docker_engine import path_inside
from tests.drivers.test_contract import Subject
from tests.stack import Stack, remove_installation, shared_store

FIT = {
    "OSType": "linux",
    "ApiVersion": "1.41",
    "SecurityOptions": ["name=seccomp,profile=default"],
    "Runtimes": {"runc": {}, "runsc": {}},
    **dict.fromkeys(("MemoryLimit", "PidsLimit", "SwapLimit", "CpuCfsQuota"), True),
}
HOSTILE_OUTPUT = """
cd /output; truncate -s 1T a-sparse; echo secret > /workspace/secret; ln -s /workspace link; mkfifo pipe
echo twice > hard; ln hard hard2; touch $'\\xff'; head -c 2M /dev/zero > large
mkdir flood closed; (cd flood; seq 2000 | xargs touch); echo in > closed/file; chmod 0 closed/file closed
echo report > z-report; chmod +x z-report
"""


@pytest.fixture
def api(docker_engine):
    with closing(docker.APIClient(docker_engine, version="auto")) as client:
        yield client


@contextmanager
def booted(oci_runtime):
    layout = Layout(Path(tempfile.mkdtemp(prefix="stockade-", dir="/var/tmp")), shared_store())
    try:
        with asyncio.Runner() as runner:
            subject = Subject("docker", {"oci_runtime": oci_runtime}, layout, runner)
            subject.boot()
            yield subject
            subject.disconnect()
    finally:
        remove_installation(layout)


def things_of(api, session):
    ours = {"label": f"{containers.SESSION}={session.replace('-', '')}"}
    found = {each["Names"][0].rpartition("-")[2]: each for each in api.containers(all=True, filters=ours)}
    return found | {
        each["Name"].rpartition("-")[2]: each for each in api.volumes(filters=ours)["Volumes"] or []
    }


@pytest.mark.parametrize("oci_runtime", ["runc", pytest.param("runsc", marks=pytest.mark.soak)])
def test_a_container_is_hardened_and_leaves_nothing(api, oci_runtime):
    with booted(oci_runtime) as subject:
        found = api.inspect_container(things_of(api, subject.id)["sandbox"]["Id"])
        settings = found["HostConfig"]
        assert (settings["Privileged"], settings["LogConfig"]["Type"]) == (False, "none")
        assert settings["MemorySwap"] == settings["Memory"] > 0
        assert {mount["Type"] for mount in found["Mounts"]} == {"volume"}
        assert subject.sh("id -u; awk '/^Cap(Eff|Bnd)/ {print $2+0}' /proc/self/status").split() == [
            "1000",
            "0",
            "0",
        ]
        assert subject.sh("awk -F: 'NR > 2 && $1 !~ / lo$/' /proc/net/dev") == ""
        for path in (
            "/etc/passwd",
            "/new",
            "/input/given",
            "/.stockade/runtimes/__init__.py",
            "/.stockade/new",
        ):
            assert subject.sh(f"(: > {path}) 2>/dev/null || echo refused") == "refused", path
        assert subject.sh("cat /input/given") == "given"
        assert "No space" in subject.sh("head -c 65M /dev/zero 2>&1 > /tmp/full; rm /tmp/full")
        if oci_runtime == "runc":
            assert subject.sh("awk '/^(Seccomp|NoNewPrivs):/ {print $2}' /proc/self/status").split() == [
                "1",
                "2",
            ]
            assert subject.sh("kill -KILL 1; kill -STOP 1; kill -TERM 1; echo alive") == "alive"
            assert subject.sh("(: >> /proc/1/fd/1) 2>/dev/null || echo refused") == "refused"
        assert subject.sh("(: >> /proc/1/mem) 2>/dev/null || echo refused") == "refused"
        forks = 'import os\ntry:\n for n in range(200): os.posix_spawn("/bin/sleep", ["sleep", "600"], {})\nfinally: print(n)'
        assert 50 < int(subject.sh(f"exec python3 -c '{forks}' 2>/dev/null")) < 64
        subject.destroy()
        assert things_of(api, subject.id) == {}


def test_hostile_output_is_copied_as_the_importer_would_and_lost_volumes_are_not_replaced(
    docker_engine, api, tmp_path
):
    with booted("runc") as subject:
        subject.sh(HOSTILE_OUTPUT)
        budget = importer.Budget(100, MIB)
        output = path_inside(docker_engine, things_of(api, subject.id)["output"]["Mountpoint"])
        for number, paths in enumerate((["link/secret", "a-sparse", "closed/file", "absent"], None)):
            (ours := tmp_path / f"ours{number}").mkdir()
            (direct := tmp_path / f"direct{number}").mkdir()
            subject.copy_output(ours, paths, budget)
            importer.copy_output(output, direct, paths, budget)
            assert {path.name: path.read_bytes() for path in ours.iterdir()} == {
                path.name: path.read_bytes() for path in direct.iterdir()
            }
        assert (ours / "pack").read_text() == "report\nin\n"
        assert {each["reason"] for each in json.loads((ours / "summary.json").read_text())["skipped"]} == {
            *(
                "sparse",
                "symlink",
                "not_a_regular_file",
                "hard_link",
                "name_not_utf8",
                "too_large",
                "too_many_files",
            )
        }
        assert eventually(subject.stored_bytes) > 2 * MIB

        subject.stop()
        api.remove_container(things_of(api, subject.id)["holder"]["Id"])
        api.remove_volume(things_of(api, subject.id)["workspace"]["Name"])
        with pytest.raises(RuntimeFailure, match="has no volume"):
            subject.create(subject.spec)


@pytest.mark.soak
def test_a_session_outlasts_its_node_a_hog_and_a_backup(docker_engine, api, tmp_path):
    with ExitStack() as stacks:
        stack = stacks.enter_context(Stack(RUNTIMES="docker", DOCKER_HOST=docker_engine))
        owner = stack.member(stack.tenant())
        session = owner.session(limits={"memory_mb": 128})
        as_root = session.request("POST", "/commands", json={"command": "id", "user": "root"})
        assert refusal(as_root) == (403, "root_not_allowed")

        counting = session.start("for n in {1..300}; do echo $n; sleep 0.005; done")
        stack.kill("node")
        assert session.wait(counting)["stdout"].split() == [str(n) for n in range(1, 301)]

        hog = session.run("python3 -c 'x = b\"x\" * 2**30'")
        assert (hog["exit_code"], hog["reason"]) == (137, "out_of_memory")
        session.sh("echo kept > file; ln -s /etc ~/link; truncate -s 64M /output/holes; chmod 600 file")
        session.sh("sleep 600 >/dev/null 2>&1 &")
        saved = session.ok("POST", "/checkpoints")
        assert (saved["memory"], bool(saved["files_only_reason"])) == (False, True)
        assert session.sh("touch later; pgrep -c sleep") == "1"

        assert "Warning" not in stack.cli(
            "backup", "--force", "--without-store", str(tmp_path / "backup.tar")
        )
        assert (tmp_path / "backup.tar").stat().st_size < 32 * MIB
        stack.stop()
        copy = Stack(RUNTIMES="docker", DOCKER_HOST=docker_engine)
        copy.cli("restore", str(tmp_path / "backup.tar"))
        stacks.enter_context(copy)
        again = Session(Client(copy.url, owner.token, owner.username, owner.tenant), session.id)
        listing = again.sh(
            "cat file; readlink ~/link; stat -c %s /output/holes; stat -c %a:%U file; touch ~/new"
        )
        assert listing.split() == ["kept", "/etc", str(64 * MIB), "600:user"]
        again.ok("POST", "/rollback", checkpoint=saved["id"])
        assert again.sh("ls ~; ls; stat -c %a file; cat file").split() == ["link", "file", "600", "kept"]
        assert again.ok("DELETE")["state"] == "ended"
        eventually(lambda: not any((copy.layout.node / "docker/checkpoints").iterdir()))
        ours = {"label": f"{containers.INSTALLATION}={installation_of(copy.layout)}"}
        assert [
            each for each in api.volumes(filters=ours)["Volumes"] or [] if "agent" not in each["Name"]
        ] == []
        assert "workspace" in things_of(api, session.id)
        assert "Traceback" not in stack.log + copy.log


@pytest.mark.soak
def test_a_runsc_class_keeps_memory_until_it_is_discarded(docker_engine, api):
    with Stack(RUNTIMES="docker", DOCKER_HOST=docker_engine, FREEZE_SECONDS=1) as stack:
        name = stack.runtime_class("docker", options={"oci_runtime": "runsc"})
        session = stack.member(stack.tenant(runtime_classes=[name])).session(runtime_class=name)
        terminal = session.terminal()
        terminal.type("kept=$((6 * 7)); echo set$kept\n")
        terminal.shows("set42")
        for turn in range(2):
            session.suspend()
            assert "None is stranded" in stack.cli("doctor")
            terminal.type(f"echo turn{turn}$kept\n")
            terminal.shows(f"turn{turn}42")
        session.sh("echo report > /output/report")
        session.suspend()
        session.publish()
        assert "sandbox" in things_of(api, session.id)
        session.suspend(memory=False)
        assert "sandbox" not in things_of(api, session.id)
        assert "Traceback" not in stack.log


def test_an_engine_is_reached_over_tls(docker_engine, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    ours = authority.issue_cert("client.example.com")
    ours.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    ours.private_key_pem.write_to_path(tmp_path / "key.pem")

    def relay(plain):
        with (
            suppress(OSError),
            context.wrap_socket(plain, True) as client,
            socket.socket(socket.AF_UNIX) as engine,
        ):
            engine.connect(docker_engine.removeprefix("unix://"))
            other = {client: engine, engine: client}
            while data := (source := select.select(other, [], [])[0][0]).recv(MIB):
                other[source].sendall(data)

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        monkeypatch.setenv("STOCKADE_DOCKER_HOST", f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("STOCKADE_DOCKER_CERT_PATH", str(tmp_path))
        with booted("runc") as subject:
            assert len(subject.sh("echo report > /output/report; seq 100000").split()) == 100000
            assert subject.read_fenced("report") == "report\n"
        trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
        assert "certificate" in host.examine(Layout(tmp_path, tmp_path))[0].detail
        listener.shutdown(socket.SHUT_RDWR)


def test_copies_that_the_store_has_lost_leave_the_engine(api, tmp_path):
    cache = ImageCache(Engine(Address.from_environment()), tmp_path, "installation")
    (folder := tmp_path / "agent").mkdir()
    volume = cache.agent("sha256:" + "0" * 64, folder)
    image = cache.image(Image("gone", "sha256:" + "1" * 64, folder, 0))
    api.tag(image, "not-ours")
    other = api.create_volume("not-ours")["Name"]
    cache.prune()
    assert api.inspect_image("not-ours")["RepoTags"] == ["not-ours:latest"]
    left = {each["Name"] for each in api.volumes()["Volumes"]}
    assert (volume in left, other in left) == (False, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"SecurityOptions": []}, "seccomp"),
        ({"SecurityOptions": ["name=seccomp,profile=unconfined"]}, "seccomp"),
        ({"PidsLimit": False}, "process limits"),
        ({"MemoryLimit": False}, "memory limits"),
        ({"ApiVersion": "1.40"}, "20.10"),
        ({"Runtimes": {"runc": {}}}, "no runtime named runsc"),
    ],
)
def test_an_engine_that_cannot_confine_is_refused(change, cause):
    with pytest.raises(Unsupported, match=cause):
        engine_info.capabilities(FIT | change, "runsc")


def test_capabilities_follow_the_engine():
    assert engine_info.capabilities(FIT, "runc").enforces == {"cpus", "memory_mb", "processes", "output_mb"}
    assert "memory_mb" not in engine_info.capabilities(FIT | {"SwapLimit": False}, "runc").enforces
    assert not engine_info.capabilities(FIT, "runsc").keeps_memory


def test_an_absent_engine_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_RUNTIMES", "docker")
    monkeypatch.setenv("STOCKADE_DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    with pytest.raises(SetupError, match=r"absent\.sock does not answer: No such file"):
        host.prepare(Layout(tmp_path, shared_store()), print)


def test_an_upload_fails_with_its_source():
    def write(file):
        file.write(b"half")
        raise SetupError("unreadable")

    with pytest.raises(SetupError):
        list(streamed(write))


@pytest.mark.parametrize("seed", range(5))
def test_attached_output_is_whole_however_it_is_cut(seed):
    chance = random.Random(seed)
    pieces = [(chance.choice((1, 1, 2)), chance.randbytes(chance.randrange(40))) for _ in range(200)]
    wire = b"HTTP/1.1 101 UPGRADED\r\nUpgrade: tcp\r\n\r\n"
    wire += b"".join(bytes([kind, 0, 0, 0]) + len(data).to_bytes(4, "big") + data for kind, data in pieces)

    async def read():
        protocol, at = Demultiplexer(reader := asyncio.StreamReader()), 0
        while at < len(wire):
            protocol.data_received(wire[at : (at := at + chance.randrange(1, 60))])
        protocol.eof_received()
        return await reader.read()

    assert asyncio.run(read()) == b"".join(data for kind, data in pieces if kind == 1)
