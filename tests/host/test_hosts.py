"""Hosts that are unlike the one that the tests run on."""

import ast
import errno
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from runtimes.base import syscalls
from runtimes.base.layout import Layout
from runtimes.drivers.gvisor import trial
from runtimes.host import SetupError, checks, refuse_unfit_host
from runtimes.images.builds import Build
from tests.cli.support import ROOT, write_program

# conda builds Python against an old glibc. Debian 12's and Ubuntu 22.04's 3.11 lack the last two.
NOT_IN_EVERY_PYTHON = re.compile(
    r"os\.(pidfd_open|P_PIDFD|memfd_create|MFD_\w+|copy_file_range|RWF_\w+|getrandom|O_PATH|O_TMPFILE"
    r"|SEEK_DATA|SEEK_HOLE)|signal\.pidfd_send_signal|fcntl\.F_(\w*SEAL\w*|.ETPIPE_SZ|OFD_\w+)"
    r"|resource\.prlimit|time\.CLOCK_BOOTTIME|socket\.(TCP_NOTSENT_LOWAT|TCP_USER_TIMEOUT|AF_VSOCK)"
    r"|tarfile\.(\w+_filter|FilterError)|sys\.[gs]et_int_max_str_digits"
)


def names_in(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_host_uses_only_what_every_python_has():
    """Add what is needed to runtimes/base/syscalls.py. The guest runs on the image's Python."""
    paths = [
        path for top in ("console", "runtimes", "sessions", "stockade") for path in (ROOT / top).rglob("*.py")
    ]
    on_host = [path for path in paths if not path.is_relative_to(ROOT / "runtimes/guest")]
    assert not [
        (path, name) for path in on_host for name in names_in(path) if NOT_IN_EVERY_PYTHON.fullmatch(name)
    ]


def create_venv_beside_python_3_10(folder, apt_get):
    tools = folder / "bin"
    write_program(tools / "python3", '[ "$1" = -V ] && echo Python 3.10.12')
    write_program(
        tools / "apt-get", f'echo "$@" >> {folder}/apt.log; case "$*" in *install*) {apt_get};; esac'
    )
    write_program(tools / "id", "echo 0")
    for name in ("dirname", "env", "cp"):
        (tools / name).symlink_to(shutil.which(name))
    script = (ROOT / "scripts/setup.sh").read_text().replace(" /usr/bin/python3", "")
    (tools / "setup.sh").write_text(f"{script}\ncreate_venv")
    command = [shutil.which("bash"), "-eu", "setup.sh"]
    return subprocess.run(command, cwd=tools, env={"PATH": str(tools)}, capture_output=True, text=True)


def test_python_3_11_is_installed_beside_an_older_one(tmp_path):
    candidate = f'case "$*" in *releaselevel*) exit 1;; -V) echo Python 3.11.0rc1;; -m*) echo "$@" > {tmp_path}/ran;; esac'
    write_program(tmp_path / "python3.11", candidate)
    done = create_venv_beside_python_3_10(tmp_path, f"cp {tmp_path}/python3.11 {tmp_path}/bin")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "apt.log").read_text().endswith(" python3.11 python3.11-venv\n")
    assert (tmp_path / "ran").read_text().startswith("-m venv")
    assert "Python 3.11.0rc1 is a pre-release" in done.stderr


def test_a_distribution_without_python_3_11_is_told_so(tmp_path):
    done = create_venv_beside_python_3_10(tmp_path, "exit 100")
    assert done.returncode == 1
    assert "needs Python 3.11 or later, and this is Python 3.10.12" in done.stderr


def test_doctor_warns_of_a_pre_release_python(tmp_path, monkeypatch):
    monkeypatch.setattr(
        checks, "sys", SimpleNamespace(version_info=SimpleNamespace(releaselevel="candidate"))
    )
    findings = checks.examine(Layout(tmp_path / "data", tmp_path / "store"))
    assert [each.status for each in findings if each.subject == "Python"] == ["warn"]


@pytest.mark.parametrize(("version", "blamed"), [("0.0~20240729.0", True), ("release-20260817.0", False)])
def test_an_old_build_without_a_terminal_names_the_release_that_new_glibc_needs(tmp_path, version, blamed):
    reason = trial._no_terminal(Build("sha256:0", version, tmp_path))
    assert ("glibc 2.42 or later needs gVisor 20260316" in reason) == blamed


def test_the_kernel_says_which_filesystems_it_has():
    syscalls.load_filesystem("tmpfs")
    with pytest.raises(OSError, match=os.strerror(errno.ENODEV)):
        syscalls.load_filesystem("no-such-filesystem")


@pytest.fixture
def without_xfs(tmp_path, monkeypatch):
    (tmp_path / "filesystems").write_text("\text4\nnodev\toverlay\n")
    monkeypatch.setattr(checks, "FILESYSTEMS", tmp_path / "filesystems")


def test_a_missing_filesystem_is_named_with_its_fix(without_xfs, monkeypatch):
    load = syscalls.load_filesystem
    monkeypatch.setattr(syscalls, "load_filesystem", lambda kind: load(f"no-{kind}"))
    with pytest.raises(
        SetupError, match=r"cannot mount xfs \(for the pool of volumes\)\. Run `modprobe -a xfs`"
    ):
        refuse_unfit_host()


@pytest.mark.parametrize(("modprobe", "status"), [("exit 0", "ok"), ("exit 1", "warn")])
def test_an_ordinary_user_looks_for_the_module(without_xfs, tmp_path, monkeypatch, modprobe, status):
    write_program(tmp_path / "bin/modprobe", modprobe)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert [each.status for each in checks.isolation() if each.subject == "filesystems"] == [status]
