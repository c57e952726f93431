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
from runtimes.guest.mounts import (
    BIND,
    MOVE,
    NEW_MOUNTS,
    NEW_PIDS,
    NO_ATIME,
    NO_SUID,
    PLAIN,
    READ_ONLY,
    REMOUNT,
    check,
    libc,
    mount,
    unshare,
    write,
)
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

_DROP_FROM_BOUNDING_SET, _NO_NEW_PRIVILEGES, _CAPABILITY_VERSION = 24, 38, 0x20080522
_ADD_ENTROPY, _RESEED, _SET_INTERFACE_FLAGS = 0x40085203, 0x5207, 0x8914
_RESIZE_EXT4, _BLOCK_BYTES = 0x40086610, 4096


def _device(kind: str, attribute: str, wanted: str) -> str:
    """A port gets its name a moment after its driver has loaded."""
    while True:
        for name in os.listdir(f"/sys/class/{kind}"):
            with suppress(OSError), open(f"/sys/class/{kind}/{name}/{attribute}", "rb") as file:
                if file.read().strip() == wanted.encode():
                    return f"/dev/{name}"
        time.sleep(0.005)


def _set_up_machine(settings: Message) -> None:
    mount("proc", "/proc", "proc")
    mount("sysfs", "/sys", "sysfs", PLAIN)
    mount("dev", "/dev", "devtmpfs")
    for name, value in SYSCTLS.items():
        write(f"/proc/sys/{name}", value)
    mount("cgroup", CGROUPS, "cgroup2")
    # Docker needs the others for a container's own limits.
    controllers = "+pids +cpu +cpuset +io +memory" if settings["docker"] else "+pids"
    write(f"{CGROUPS}/cgroup.subtree_control", controllers)
    os.mkdir(WORKLOAD)
    # Linux does not hold root to RLIMIT_NPROC. This gives root and the user a full count each.
    write(f"{WORKLOAD}/pids.max", 2 * settings["processes"])
    socket.sethostname("sandbox")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", 1))


def _mount_session_disks(settings: Message) -> None:
    disk = _device("block", "serial", "volume")
    mount(disk, VOLUME, "ext4", PLAIN | NO_ATIME, "discard,noinit_itable,errors=remount-ro")
    _grow_filesystem(disk)
    with _using_reserved_blocks(disk):
        _empty_tmp()
        upper, work = root_layer.prepare(VOLUME, settings["image"])
        mount(
            "root",
            ROOT,
            "overlay",
            PLAIN,
            f"lowerdir=/,upperdir={upper},workdir={work},{root_layer.OPTIONS}",
        )
        root_layer.clear_mount_points(ROOT)
        for name, target in (settings["folders"] | {"tmp": "/tmp"}).items():
            mount(f"{VOLUME}/{name}", ROOT + target, flags=BIND)
        _mount_docker_data(create=settings["docker"])
    mount(settings["agent"], ROOT + settings["agent"], flags=BIND)
    mount("sysfs", f"{ROOT}/sys", "sysfs", READ_ONLY | PLAIN)
    mount(_device("block", "serial", "input"), f"{ROOT}/input", "ext4", READ_ONLY | PLAIN)


def _mount_docker_data(*, create: bool) -> None:
    """Its layers cannot lie on an overlay. A session that has lost the option can still delete them."""
    with suppress(OSError):
        if create:
            os.makedirs(f"{VOLUME}/docker", 0o710, exist_ok=True)
        if os.path.isdir(f"{VOLUME}/docker"):
            mount(f"{VOLUME}/docker", f"{ROOT}/var/lib/docker", flags=BIND)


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
    write(setting, 0)
    yield
    write(setting, reserved)


def _empty_tmp() -> None:
    with suppress(RecursionError):
        shutil.rmtree(f"{VOLUME}/tmp", ignore_errors=True)
    os.makedirs(f"{VOLUME}/tmp", exist_ok=True)


def _enter_container(settings: Message, channel: int) -> None:
    write(f"{WORKLOAD}/cgroup.procs", 0)
    unshare(NEW_MOUNTS)
    # As switch_root does, since the initramfs below allows no pivot_root.
    os.chdir(ROOT)
    mount(".", "/", flags=MOVE)
    os.chroot(".")
    mount("proc", "/proc", "proc", PLAIN)
    for path in filter(os.path.exists, ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq")):
        mount(path, path, flags=BIND)
        mount(path, path, flags=BIND | REMOUNT | READ_ONLY)
    mount("tmpfs", "/dev", "tmpfs", NO_SUID, "mode=755,size=1m")
    os.umask(0)
    for name, numbers in DEVICES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR | 0o666, os.makedev(*numbers))
    os.umask(0o022)
    for name, target in LINKS.items():
        os.symlink(target, f"/dev/{name}")
    mount("devpts", "/dev/pts", "devpts", NO_SUID, "ptmxmode=666,mode=620")
    mount("tmpfs", "/dev/shm", "tmpfs", PLAIN, f"mode=1777,size={settings['memory_mb'] // 2}m")
    mount("tmpfs", "/run", "tmpfs", PLAIN, f"mode=755,size={settings['memory_mb'] // 4}m")
    mount("tmpfs", "/run/stockade", "tmpfs", PLAIN, "mode=755,size=32m")
    os.dup2(channel, 0)
    os.dup2(channel, 1)
    os.dup2(devnull := os.open("/dev/null", os.O_WRONLY), 2)
    os.close(devnull)
    os.close(channel)
    if settings["docker"]:
        # Here, since it would add to every microVM's start.
        from runtimes.guest import docker_engine

        docker_engine.start(settings["python"])
    resource.setrlimit(resource.RLIMIT_NPROC, (settings["processes"],) * 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES,) * 2)
    _drop_privileges()
    before_result.append(_make_durable)


def _drop_privileges() -> None:
    zeros = [ctypes.c_ulong(0)] * 3
    for capability in set(range(64)).difference(CAPABILITIES):
        # It fails only for a number that this kernel does not have.
        libc.prctl(_DROP_FROM_BOUNDING_SET, ctypes.c_ulong(capability), *zeros)
    kept = sum(1 << capability for capability in CAPABILITIES)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    check(libc.capset(header, struct.pack("6I", kept, kept, 0, 0, 0, 0)), "capset")
    check(libc.prctl(_NO_NEW_PRIVILEGES, ctypes.c_ulong(1), *zeros), "prctl")


def _make_durable(request: Message) -> None:
    """Unlike a container's, this kernel's cache dies with the sandbox."""
    if request.get("type") in WRITING_STREAMS:
        os.sync()


def _freeze_workload() -> None:
    write(f"{WORKLOAD}/cgroup.freeze", 1)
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
    write(f"{WORKLOAD}/cgroup.freeze", 0)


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
            unshare(NEW_PIDS)
            if not (pid := os.fork()):
                os.close(port)
                _enter_container(settings, channel)
                return
            agent.append(os.pidfd_open(pid))
    os.sync()
    # The kernel then resets the machine, which ends QEMU.
    os._exit(0)
