"""A Docker daemon of the tests' own. It has its own processes, mounts and network, so it leaves no trace."""

import json
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests import builds, host_programs
from tests.client import eventually

# containerd puts its sockets in /run and makes a folder in /opt, whatever it is told.
# The engine's data is in memory, since flushing and then erasing an image takes a disk many seconds.
_INSIDE = """
mount -t tmpfs tmpfs /run
# This namespace's copies of another test's mounts would keep its disk busy through a power cut.
for disk in /var/tmp/stockade-disk-*/disk; do umount --lazy "$disk" 2>/dev/null || true; done
case "$0" in /opt/*) ;; *) mount -t tmpfs tmpfs /opt ;; esac
"$0" --config-file "$1" & wait
"""
_CONTAINED = ("setpriv", "--pdeathsig=KILL", "unshare", "--net", "--pid", "--mount-proc", "--kill-child")


def _settings(folder):
    runsc = builds.current().binary
    return {
        "hosts": [f"unix://{folder}/docker.sock"],
        "data-root": "/run/data",
        "exec-root": "/run/docker",
        "pidfile": "/run/docker.pid",
        "deprecated-key-path": str(folder / "key.json"),
        "cgroup-parent": f"/{folder.name}",
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "bridge": "none",
        **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq"), False),
        "experimental": True,
        "runtimes": {"runsc": {"path": str(runsc), "runtimeArgs": ["--network=none"]}},
    }


def _answers(folder):
    transport = httpx.HTTPTransport(uds=str(folder / "docker.sock"))
    with suppress(httpx.TransportError), httpx.Client(transport=transport) as client:
        return client.get("http://docker/_ping").status_code == 200
    return False


def _remove_cgroups(name):
    tops = [top for depth in ("", "*/") for top in Path("/sys/fs/cgroup").glob(depth + name)]
    groups = [*(path for top in tops for path in top.glob("*/")), *tops]
    with suppress(OSError):
        # A frozen process does not die until it is thawed.
        for state in (path / "freezer.state" for path in groups):
            if state.exists():
                state.write_text("THAWED")
        for path in groups:
            path.rmdir()
        return True
    return False


@contextmanager
def private_engine():
    """Gives the URL."""
    folder = Path(tempfile.mkdtemp(prefix="stockade-engine-", dir="/var/tmp"))
    (folder / "daemon.json").write_text(json.dumps(_settings(folder)))
    command = [*_CONTAINED, "bash", "-ec", _INSIDE, host_programs.find("dockerd"), folder / "daemon.json"]
    with open(folder / "log", "w") as log:
        env = {"PATH": f"{host_programs.search_path()}:/usr/sbin:/sbin"}
        daemon = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        eventually(lambda: _answers(folder) or daemon.poll() is not None, 90)
        assert daemon.poll() is None, (folder / "log").read_text()
        (folder / "root").symlink_to(f"/proc/{daemon.pid}/root")
        yield f"unix://{folder}/docker.sock"
    finally:
        daemon.kill()
        daemon.wait()
        eventually(lambda: _remove_cgroups(folder.name))
        shutil.rmtree(folder)


def path_inside(url, path):
    """How the tests can reach a path of the engine's."""
    return Path(url.removeprefix("unix://")).with_name("root") / path.lstrip("/")


@pytest.fixture(scope="session")
def docker_engine():
    """Its URL. A Stack needs to be told: `Stack(RUNTIMES="docker", DOCKER_HOST=docker_engine)`."""
    with private_engine() as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOCKADE_DOCKER_HOST", url)
        yield url
