"""The first process of a microVM. It puts the agent in a container, and stays outside to serve the host.

The container keeps the sandbox's root from the disks, the clock, the kernel's settings and this service.
"""

import ctypes
import fcntl
import json
import os
import resource
import select
import shutil
import socket
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from runtimes.guest import root_layer
from runtimes.guest.streams import Message, before_result

# These lie under /dev, and the container has one of its own.
VOLUME, CGROUPS, ROOT = "/dev/volume", "/dev/cgroups", "/dev/container"
WORKLOAD = f"{CGROUPS}/workload"
WRITING_STREAMS = ("command", "shell_command", "terminal", "write_file", "remove")
MAX_OPEN_FILES = 8192
# The host's time is old by when it is read, so a clock that seems a little ahead is right.
MAX_AHEAD_SECONDS, MAX_BEHIND_SECONDS = 5, 0.02
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and NET_BIND_SERVICE.
CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 10)
DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
SYSCTLS = {
    # What no result has acknowledged reaches the disk within two seconds, and a flush stays short.
    "vm/dirty_expire_centisecs": 100,
    "vm/dirty_writeback_centisecs": 100,
    "vm/dirty_bytes": 64 * 1024 * 1024,
    "vm/overcommit_memory": 1,
    "user/max_user_namespaces": 0,
    "kernel/modules_disabled": 1,
}

_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _NO_ATIME, _BIND = 0x1, 0x2, 0x4, 0x20, 0x400, 0x1000
_PLAIN = _NO_SUID | _NO_DEVICES
_MOVE, _NEW_MOUNTS, _NEW_PIDS = 0x2000, 0x20000, 0x20000000
_DROP_FROM_BOUNDING_SET, _NO_NEW_PRIVILEGES, _CAPABILITY_VERSION = 24, 38, 0x20080522
_ADD_ENTROPY, _RESEED, _SET_INTERFACE_FLAGS = 0x40085203, 0x5207, 0x8914
_RESIZE_EXT4, _BLOCK_BYTES = 0x40086610, 4096

_libc = ctypes.CDLL(None, use_errno=True)


def _check(status: int, what: str) -> None:
    if status < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    if not os.path.exists(target):
        os.makedirs(target)
    arguments = (source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode())
    _check(_libc.mount(*arguments), target)


def _write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())


def _device(kind: str, attribute: str, wanted: str) -> str:
    """A port gets its name a moment after its driver has loaded."""
    while True:
        for name in os.listdir(f"/sys/class/{kind}"):
            with suppress(OSError), open(f"/sys/class/{kind}/{name}/{attribute}", "rb") as file:
                if file.read().strip() == wanted.encode():
                    return f"/dev/{name}"
        time.sleep(0.005)


def _set_up_machine(settings: Message) -> None:
    _mount("proc", "/proc", "proc")
    _mount("sysfs", "/sys", "sysfs", _PLAIN)
    _mount("dev", "/dev", "devtmpfs")
    for name, value in SYSCTLS.items():
        _write(f"/proc/sys/{name}", value)
    _mount("cgroup", CGROUPS, "cgroup2")
    _write(f"{CGROUPS}/cgroup.subtree_control", "+pids")
    os.mkdir(WORKLOAD)
    # Linux does not hold root to RLIMIT_NPROC. This gives root and the user a full count each.
    _write(f"{WORKLOAD}/pids.max", 2 * settings["processes"])
    socket.sethostname("sandbox")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", 1))


def _mount_session_disks(settings: Message) -> None:
    disk = _device("block", "serial", "volume")
    _mount(disk, VOLUME, "ext4", _PLAIN | _NO_ATIME, "discard,noinit_itable,errors=remount-ro")
    _grow_filesystem(disk)
    with _using_reserved_blocks(disk):
        _empty_tmp()
        upper, work = root_layer.prepare(VOLUME, settings["image"])
        _mount(
            "root",
            ROOT,
            "overlay",
            _PLAIN,
            f"lowerdir=/,upperdir={upper},workdir={work},{root_layer.OPTIONS}",
        )
        root_layer.clear_mount_points(ROOT)
        for name, target in (settings["folders"] | {"tmp": "/tmp"}).items():
            _mount(f"{VOLUME}/{name}", ROOT + target, flags=_BIND)
    _mount(settings["agent"], ROOT + settings["agent"], flags=_BIND)
    _mount("sysfs", f"{ROOT}/sys", "sysfs", _READ_ONLY | _PLAIN)
    _mount(_device("block", "serial", "input"), f"{ROOT}/input", "ext4", _READ_ONLY | _PLAIN)


def _grow_filesystem(disk: str) -> None:
    """The host enlarges a volume's file, and leaves the filesystem in it alone."""
    with open(disk, "rb", buffering=0) as device:
        blocks = device.seek(0, os.SEEK_END) // _BLOCK_BYTES
    folder = os.open(VOLUME, os.O_RDONLY)
    try:
        # It must start even so, or nobody could reach its files.
        with suppress(OSError):
            fcntl.ioctl(folder, _RESIZE_EXT4, struct.pack("Q", blocks))
    finally:
        os.close(folder)


@contextmanager
def _using_reserved_blocks(disk: str) -> Iterator[None]:
    """Frees ext4's reserved blocks for a moment, so that a full volume can still start."""
    setting = f"/sys/fs/ext4/{os.path.basename(disk)}/reserved_clusters"
    with open(setting) as file:
        reserved = file.read()
    _write(setting, 0)
    yield
    _write(setting, reserved)


def _empty_tmp() -> None:
    with suppress(RecursionError):
        shutil.rmtree(f"{VOLUME}/tmp", ignore_errors=True)
    os.makedirs(f"{VOLUME}/tmp", exist_ok=True)


def _enter_container(settings: Message, channel: int) -> None:
    _write(f"{WORKLOAD}/cgroup.procs", 0)
    _check(_libc.unshare(_NEW_MOUNTS), "unshare")
    # As switch_root does, since the initramfs below allows no pivot_root.
    os.chdir(ROOT)
    _mount(".", "/", flags=_MOVE)
    os.chroot(".")
    _mount("proc", "/proc", "proc", _PLAIN)
    for path in filter(os.path.exists, ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq")):
        _mount(path, path, flags=_BIND)
        _mount(path, path, flags=_BIND | _REMOUNT | _READ_ONLY)
    _mount("tmpfs", "/dev", "tmpfs", _NO_SUID, "mode=755,size=1m")
    os.umask(0)
    for name, numbers in DEVICES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR | 0o666, os.makedev(*numbers))
    os.umask(0o022)
    for name, target in LINKS.items():
        os.symlink(target, f"/dev/{name}")
    _mount("devpts", "/dev/pts", "devpts", _NO_SUID, "ptmxmode=666,mode=620")
    _mount("tmpfs", "/dev/shm", "tmpfs", _PLAIN, f"mode=1777,size={settings['memory_mb'] // 2}m")
    _mount("tmpfs", "/run", "tmpfs", _PLAIN, f"mode=755,size={settings['memory_mb'] // 4}m")
    _mount("tmpfs", "/run/stockade", "tmpfs", _PLAIN, "mode=755,size=32m")
    os.dup2(channel, 0)
    os.dup2(channel, 1)
    os.dup2(devnull := os.open("/dev/null", os.O_WRONLY), 2)
    os.close(devnull)
    os.close(channel)
    resource.setrlimit(resource.RLIMIT_NPROC, (settings["processes"],) * 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES,) * 2)
    _drop_privileges()
    before_result.append(_make_durable)


def _drop_privileges() -> None:
    zeros = [ctypes.c_ulong(0)] * 3
    for capability in set(range(64)).difference(CAPABILITIES):
        # It fails only for a number that this kernel does not have.
        _libc.prctl(_DROP_FROM_BOUNDING_SET, ctypes.c_ulong(capability), *zeros)
    kept = sum(1 << capability for capability in CAPABILITIES)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    _check(_libc.capset(header, struct.pack("6I", kept, kept, 0, 0, 0, 0)), "capset")
    _check(_libc.prctl(_NO_NEW_PRIVILEGES, ctypes.c_ulong(1), *zeros), "prctl")


def _make_durable(request: Message) -> None:
    """Unlike a container's, this kernel's cache dies with the sandbox."""
    if request.get("type") in WRITING_STREAMS:
        os.sync()


def _freeze_workload() -> None:
    _write(f"{WORKLOAD}/cgroup.freeze", 1)
    for _ in range(200):
        with open(f"{WORKLOAD}/cgroup.events", "rb") as events:
            if b"frozen 1" in events.read():
                return
        time.sleep(0.005)


def _wake(now: float, seed: bytes) -> None:
    if not -MAX_AHEAD_SECONDS < now - time.time() < MAX_BEHIND_SECONDS:
        time.clock_settime(time.CLOCK_REALTIME, now)
    with open("/dev/urandom", "wb", buffering=0) as random:
        fcntl.ioctl(random, _ADD_ENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(random, _RESEED)
    _write(f"{WORKLOAD}/cgroup.freeze", 0)


def _requests(port: int, ended: list[int]) -> Iterator[Message]:
    """Until a descriptor in `ended` is ready. Each is answered when the next is asked for."""
    buffer = b""
    while select.select([port, *ended], [], [])[0] == [port]:
        if not (data := os.read(port, 4096)):
            time.sleep(0.01)
        *lines, buffer = (buffer + data).split(b"\n")
        for line in lines:
            try:
                request = json.loads(line)
            except ValueError:
                # A snapshot can hold half a line.
                continue
            yield request
            os.write(port, request["id"].encode())


def main(settings: Message) -> None:
    """Returns only in the container, as its first process."""
    _set_up_machine(settings)
    agent: list[int] = []
    port = os.open(_device("virtio-ports", "name", "control"), os.O_RDWR)
    channel = os.open(_device("virtio-ports", "name", "channel"), os.O_RDWR)
    for request in _requests(port, ended=agent):
        if request["do"] == "hold":
            _freeze_workload()
        if request["do"] in ("hold", "flush"):
            os.sync()
        if request["do"] == "wake":
            _wake(request["time"], bytes.fromhex(request["seed"]))
        # No sooner: up to its first wake, the machine holds nothing of a session.
        if request["do"] == "wake" and not agent:
            _mount_session_disks(settings)
            _check(_libc.unshare(_NEW_PIDS), "unshare")
            if not (pid := os.fork()):
                os.close(port)
                _enter_container(settings, channel)
                return
            agent.append(os.pidfd_open(pid))
    os.sync()
    # The kernel then resets the machine, which ends QEMU.
    os._exit(0)
