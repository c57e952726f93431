import base64
import io
import json
import os
import socket
import subprocess
import tarfile
from contextlib import suppress

import pytest

from console.cli.maintenance import image as image_command
from runtimes.base.tools import SetupError
from runtimes.images import unprivileged_build
from tests import host_programs
from tests.client import eventually
from tests.images.making import busybox, entry, layer, oci_layout
from tests.servers import CA
from tests.stack import free_port

# The registry takes only bcrypt. The password is `sesame`.
HTPASSWD = "ada:$2b$04$abcdefghijklmnopqrstuuinwY/tkBVrn3xrxQI/TgnMHhkvl85RW"


@pytest.fixture
def tiny(tmp_path):
    return oci_layout(tmp_path / "tiny", layer(entry("hello", b"hello", uid=5)), env=["A=b"])


@pytest.fixture
def registry(tmp_path):
    """With TLS and a password. Gives its address."""
    port, pem = free_port(), str(tmp_path / "registry.pem")
    CA.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
        "http": {"addr": f"127.0.0.1:{port}", "tls": {"certificate": pem, "key": pem}},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}},
    }
    (tmp_path / "registry.yml").write_text(json.dumps(settings))

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = [host_programs.find("docker-registry"), "serve", tmp_path / "registry.yml"]
    with (
        open(tmp_path / "registry.log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            eventually(listens)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def test_a_registry_with_a_password_and_a_pin(image, skopeo, registry, tiny, tmp_path, monkeypatch):
    name = f"docker://{registry}/team/tiny"
    skopeo("copy", "--dest-tls-verify=false", "--dest-creds=ada:sesame", tiny, f"{name}:1")
    assert "certificate" in image("import", "a", f"{name}:1", fails=True)
    assert "authentication required" in image("import", "a", f"{name}:1", "--insecure", fails=True)

    CA.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("STOCKADE_EXTRA_CA", str(tmp_path / "ca.pem"))
    monkeypatch.setattr("sys.stdin", io.StringIO("sesame\n"))
    first = image("import", "a", f"{name}:1", "--username", "ada")
    pin = first["source"].partition("@")[2]

    (tmp_path / "docker").mkdir()
    login = {"auths": {registry: {"auth": base64.b64encode(b"ada:sesame").decode()}}}
    (tmp_path / "docker/config.json").write_text(json.dumps(login))
    assert image("import", "b", f"{name}@{pin}")["digest"] == first["digest"]

    (manifest,) = (tmp_path / "registry").glob(f"**/blobs/sha256/*/{pin.removeprefix('sha256:')}/data")
    manifest.write_bytes(manifest.read_bytes() + b" ")
    assert "does not match" in image("import", "c", f"{name}@{pin}", fails=True)
    assert [each["name"] for each in image("ls")["items"]] == ["a", "b"]


def test_every_kind_of_source_gives_the_same_image(image, skopeo, tiny, docker_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digest = image("import", "a", tiny)["digest"]
    for source in ("oci-archive:oci.tar", "docker-archive:docker.tar", "docker-daemon:tiny:1"):
        skopeo("copy", f"--dest-daemon-host={docker_engine}", tiny, source)
        assert image("import", "a", source)["digest"] == digest


def test_a_refused_import_changes_nothing(image, store, tiny, tmp_path):
    good = image("import", "a", tiny)
    before = sorted(store.root.rglob("*"))
    foreign = oci_layout(tmp_path / "foreign", layer(entry("a")), architecture="s390x")
    for why, arguments in {
        "linux/s390x": ("a", foreign),
        "more than 1 MiB": ("a", oci_layout(tmp_path / "large", busybox()), "--max-mb", 1),
        "NAME=value": ("a", oci_layout(tmp_path / "env", layer(entry("a")), env=["\x1b[2J"])),
        "needs Python": ("default", tiny),
        "Could not fetch": ("a", f"oci-archive:{tmp_path}/none.tar"),
        "starts with one of": ("a", "tiny.tar"),
        "may follow @": ("a", "docker-daemon:tiny@sha256:abc"),
        "small letters": ("../a", tiny),
    }.items():
        assert why in image("import", *arguments, fails=True)
    assert sorted(store.root.rglob("*")) == before
    assert image("ls")["items"] == [good]


@pytest.mark.parametrize(
    "recipe", ["packages = ['--x']", "packages = ['a,b']", "packages = 'jq'", "run = 1", "["]
)
def test_a_bad_recipe_is_refused(image, tmp_path, recipe):
    (tmp_path / "bad.toml").write_text(recipe)
    assert "bad.toml" in image("build", "a", tmp_path / "bad.toml", fails=True)


def test_an_ordinary_user_asks_sudo_for_roots_store(image, store, tiny, tmp_path, monkeypatch):
    (tmp_path / "bin/sudo").write_text(
        f'#!/bin/sh\ntouch {tmp_path}/asked; shift; exec env -i PATH=/usr/bin:/bin "$@"'
    )
    (tmp_path / "bin/sudo").chmod(0o755)
    monkeypatch.setenv(image_command.image_actions.REQUEST_VARIABLE, "")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert image("import", "a", tiny)["digest"] == store.named("a").digest
    assert (tmp_path / "asked").exists()
    assert "no image 'b'" in image("rm", "b", fails=True)


def test_without_root_an_image_is_one_tar(image, store, tiny, monkeypatch):
    monkeypatch.setenv("STOCKADE_RUNTIMES", "docker")
    (store.root / "images").mkdir(parents=True)
    os.chown(store.root / "images", 1000, 1000)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    made = store.by_digest(image("import", "a", tiny)["digest"])
    assert not made.rootfs.exists()
    made.write_tar(packed := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as tar:
        assert (tar.getmember("./hello").uid, tar.getmember("./workspace").uid) == (5, 1000)
    with made.tree() as tree:
        assert tree.find("hello").read() == b"hello"

    monkeypatch.setattr(unprivileged_build, "find_tool", lambda name: None)
    with pytest.raises(SetupError, match="import default docker-daemon"):
        store.ensure_default(print)
