"""What the microVM adds to the contract: QEMU's jail, the guest's clock and entropy, and reading its disk."""

import asyncio
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from runtimes.base import importer
from runtimes.base.errors import RuntimeFailure, Unsupported
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB
from runtimes.drivers.microvm import control, disks, host, jail, output, qemu
from runtimes.drivers.streams import Transfer
from runtimes.storage import ext4
from runtimes.storage.pool import Pool
from tests.client import eventually
from tests.drivers.test_contract import SPEC, Subject
from tests.stack import remove_installation, shared_store

BUDGET = importer.Budget(files=400, bytes=8 * MIB)
AWKWARD_TREE = r"""
import os, socket
def put(name, data=b"x"):
    os.makedirs(os.path.dirname(name) or b".", exist_ok=True)
    with open(name, "wb") as file:
        file.write(data)
put(b"report", b"\xc0\x3b\x39\x98" * 300000); os.chmod("report", 0o755)
put(b"empty", b""); put(b"bad\xff"); put(b"linked"); put(b"d/" * 70 + b"deep")
os.link("linked", "twin"); os.symlink("/etc/passwd", "link"); os.symlink("/etc", "folder-link")
os.mkfifo("fifo"); socket.socket(socket.AF_UNIX).bind("socket")
for name, size in ((b"sparse", 2**33), (b"large", 9 * 2**20)):
    put(name); os.truncate(name, size)
with open("holes", "wb") as file:
    for number in range(20):
        file.seek(number * 20000); file.write(b"%d" % number)
    file.flush(); os.posix_fallocate(file.fileno(), 500000, 50000)
for number in range(150):
    put(b"many/%s-%d" % (b"n" * 60, number), b"%d" % number)
os.mkdir("flood")
for number in range(401):
    os.mknod(b"flood/%d" % number)
"""


@pytest.fixture
def layout():
    made = Layout(Path(tempfile.mkdtemp(prefix="stockade-", dir="/var/tmp")), shared_store())
    yield made
    remove_installation(made)


@pytest.fixture
def vm(emulation, layout):
    with asyncio.Runner() as runner:
        made = Subject("microvm", {}, layout, runner)
        made.origin, made.home = made.boot(), layout.node / "microvm" / made.id
        yield made
        made.disconnect()


async def begin(vm, script):
    """Return once it has printed something. Only a command that ends makes the agent flush."""
    command = Transfer()
    vm.link.open(command, {"type": "command", "argv": ["bash", "-c", script], "user": "user", "stdin": False})
    await command.read()


def drafted(copy, folder):
    draft = Path(tempfile.mkdtemp(dir=folder))
    copy(draft)
    return {path.name: path.read_bytes() for path in draft.iterdir()}


def test_without_kvm_or_the_setting_nothing_runs(layout, monkeypatch):
    monkeypatch.delenv(qemu.EMULATION, raising=False)
    monkeypatch.setattr(qemu, "KVM", layout.data / "kvm")
    runtime = host.prepare(layout, print)
    for call in (runtime.capabilities({}), runtime.create("0" * 32, SPEC, inputs=layout.data)):
        with pytest.raises(Unsupported, match="kvm, which this host lacks"):
            asyncio.run(call)
    assert host.examine(layout)[0].status == "fail"
    assert asyncio.run(runtime.sessions()) == []

    monkeypatch.setenv(qemu.EMULATION, "yes")
    assert "must be 0 or 1" in host.examine(layout)[0].detail

    monkeypatch.setenv(qemu.EMULATION, "1")
    can, finding = asyncio.run(runtime.capabilities({})), host.examine(layout)[0]
    assert (can.isolates, finding.status) == (False, "warn")
    assert "no security boundary" in can.boundary
    assert "no security boundary" in finding.detail


def test_qemu_and_the_workload_are_both_confined(vm):
    (pid,) = vm.runtime._machine(vm.id).cgroup.pids()
    process = Path(f"/proc/{pid}")
    status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines())
    assert set(status["Uid"].split()) == set(status["Gid"].split()) == {str(jail.FIRST_USER_ID + pid)}
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapPrm"], 16)) == ("2", "1", 0)
    assert (process / "ns/net").readlink() != Path("/proc/self/ns/net").readlink()
    mounts = {line.split()[1]: line.split()[3][:2] for line in (process / "mounts").read_text().splitlines()}
    pipes = {name for name in mounts if name.endswith((".in", ".out"))}
    assert {name: access for name, access in mounts.items() if name not in pipes} == {
        **dict.fromkeys(("/", "/volume"), "rw"),
        **dict.fromkeys(("/build", "/initramfs", "/image", "/agent", "/input"), "ro"),
    }
    assert vm.id not in Path("/proc/mounts").read_text()

    assert vm.sh("echo /sys/class/net/* /dev/vd* /dev/vport*") == "/sys/class/net/lo /dev/vd* /dev/vport*"
    assert vm.sh("ulimit -u; touch /tmp/a && echo allowed").split() == [str(SPEC.limits.processes), "allowed"]
    attempts = ("date -s @0", "mknod /tmp/disk b 254 0", "echo 1 >/proc/sys/vm/drop_caches", "touch /etc/a")
    script = "; ".join(f"({attempt}) >/dev/null 2>&1 && echo yes || echo no" for attempt in attempts)
    assert vm.sh(f"sudo sh -c '{script}'").split() == ["no", "no", "no", "yes"]


def test_a_restored_workload_never_sees_the_old_clock_or_the_old_random_bytes(vm, layout):
    # It takes its bytes as soon as it sees the clock jump, with no new process to stir the generator.
    watch = """
import os, time
print(flush=True)
while time.time() < 4e9:
    pass
with open("/dev/shm/new", "w") as seen:
    seen.write(os.urandom(16).hex())
os.rename("/dev/shm/new", "/dev/shm/seen")
"""
    vm.sh(f"read < <(python3 -IS -c '{watch}' 2>/dev/null)")
    (snapshot := layout.data / "snapshot").mkdir()
    vm.snapshot(snapshot)
    vm.stop()
    volume = Pool(layout.node).volumes / f"{vm.id}.ext4"
    shutil.copy(volume, snapshot / "volume")

    def restored():
        shutil.copy(snapshot / "volume", volume)
        vm.create(vm.spec, vm.origin)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                control, "time", type("Later", (), {"time": lambda: 5e9, "monotonic": time.monotonic})
            )
            vm.restore(snapshot)
        vm.greet()
        return vm.sh("until [ -e /dev/shm/seen ]; do :; done; echo $(</dev/shm/seen) $EPOCHSECONDS").split()

    first, clock = restored()
    assert 5e9 <= int(clock) < 5e9 + 120
    vm.freeze()
    before = int(time.time())
    vm.thaw()
    assert (
        vm.sh(f"until [ $EPOCHSECONDS -lt 4000000000 ]; do :; done; echo $((EPOCHSECONDS >= {before}))")
        == "1"
    )
    vm.stop()
    assert restored()[0] != first
    vm.stop()

    taken_with = json.loads((snapshot / "machine.json").read_text())
    (snapshot / "machine.json").write_text(json.dumps(taken_with | {"image disk": "made again"}))
    with pytest.raises(RuntimeFailure, match="another image disk"):
        restored()


def test_output_is_copied_as_from_a_folder_with_no_help_from_the_guest(vm, layout, monkeypatch):
    (twin := layout.data / "twin").mkdir()
    subprocess.run(["python3", "-c", AWKWARD_TREE], cwd=twin, check=True)
    assert vm.sh(f"cd /output && python3 -IS - <<'END' && echo made\n{AWKWARD_TREE}\nEND") == "made"
    monkeypatch.setattr(control, "send", lambda *_: None)
    monkeypatch.setattr("runtimes.drivers.microvm.driver.HOLD_SECONDS", 0.1)

    def both(paths):
        expected = drafted(lambda draft: importer.copy_output(twin, draft, paths, BUDGET), layout.data)
        assert drafted(lambda draft: vm.copy_output(draft, paths, BUDGET), layout.data) == expected
        return {entry["reason"] for entry in json.loads(expected["summary.json"])["skipped"]}

    assert len(both(None)) == 8
    assert both(["many", "holes", "folder-link/passwd", "missing"]) == {"not_found"}
    # Frozen, so it is killed with its journal not yet applied.
    vm.stop()
    both(None)


def test_what_no_result_has_acknowledged_is_kept_too(vm, layout):
    for name, steps in {
        "running": [],
        "frozen": [vm.freeze],
        "paused": [lambda: vm.snapshot(Path(tempfile.mkdtemp(dir=layout.data)))],
        "stopped": [vm.stop],
    }.items():
        vm.proceed()
        vm._run(begin(vm, f"echo {name} >/output/{name}; echo; sleep 600"))
        for step in steps:
            step()
        assert vm.read_fenced(name) == f"{name}\n"


@pytest.mark.soak
def test_a_full_pool_is_reported_and_damages_nothing(emulation, layout):
    pool = Pool(layout.node)
    with asyncio.Runner() as runner:
        vm = Subject("microvm", {}, layout, runner)
        try:
            vm.boot()
            vm.sh("echo kept >/output/file")
            pool.balance(0)
            vm._run(begin(vm, "echo; head -c 50M /dev/zero >fill"))
            eventually(lambda: vm.inspect().disk_failed, 90)
            vm.stop()
            pool.balance(512 * 2**20)
            vm.boot()
            assert vm.sh("echo more >>/output/file; cat /output/file") == "kept\nmore"
            assert not vm.inspect().disk_failed
        finally:
            vm.disconnect()
            vm.destroy()


@pytest.mark.soak
def test_a_damaged_volume_gives_a_clear_error_or_a_copy_within_the_budget(tmp_path):
    volume = tmp_path / "volume"
    subprocess.run(
        ["mkfs.ext4", "-q", "-b4096", "-I256", "-O", disks.VOLUME_FEATURES, volume, "16M"], check=True
    )
    (tmp_path / "file").write_bytes(b"data" * 3000)
    script = (
        "mkdir output\ncd output\nmkdir inner\nwrite file one\ncd inner\nwrite file two\nlink /output loop"
    )
    subprocess.run(["debugfs", "-wf-", volume], input=script.encode(), cwd=tmp_path, capture_output=True)
    small = importer.Budget(files=20, bytes=MIB)
    copied = drafted(lambda draft: asyncio.run(output.copy(volume, draft, None, small)), tmp_path)
    assert 2 < len(copied["files.jsonl"].splitlines()) <= small.files

    chance, damaged = random.Random(1), 0
    used = [offset for offset, byte in enumerate(volume.read_bytes()) if byte not in b"\0\xffdat"]
    with open(volume, "r+b") as disk:
        for offset in chance.choices(used, k=400):
            was = os.pread(disk.fileno(), 1, offset)
            os.pwrite(disk.fileno(), chance.randbytes(1), offset)
            with tempfile.TemporaryFile() as pack, tempfile.TemporaryFile("w") as listing:
                try:
                    with (
                        suppress(FileNotFoundError, NotADirectoryError),
                        ext4.Filesystem(disk.fileno()).root().below((b"output",)) as top,
                    ):
                        importer.copy_tree(top, pack, listing, None, small)
                except ext4.Damaged:
                    damaged += 1
                assert pack.tell() <= small.bytes
            os.pwrite(disk.fileno(), was, offset)
    assert damaged

    volume.write_bytes(volume.read_bytes().replace(b"inner", b"../.."))
    with pytest.raises(OSError, match="damaged: a folder has a name that cannot exist"):
        drafted(lambda draft: asyncio.run(output.copy(volume, draft, None, small)), tmp_path)
