"""The part of each probe that runs in the sandbox, as `python3 - NAME ARGUMENTS`. The host evaluates it.

It connects only to the markers that it is given and to listeners of its own, and each loop has a bound.
"""

import errno
import fcntl
import json
import os
import signal
import socket
import stat
import struct
import sys
import time
from contextlib import suppress

MIB = 1024 * 1024
MAX_ENTRIES = 50_000
# The kernel's own views, and the bulk of the image. What is mounted within them is still searched.
UNSEARCHED = ("/proc", "/sys", "/usr")
SIOCGIFFLAGS, IFF_UP = 0x8913, 1


def _lines(path: str) -> list[list[str]]:
    with open(path, errors="replace") as file:
        return [line.split() for line in file]


def _cause(error: OSError) -> str:
    return errno.errorcode.get(error.errno or 0, str(error))


def describe() -> dict:
    mounts = [{"path": row[1], "type": row[2], "access": row[3][:2]} for row in _lines("/proc/mounts")]
    return {"kernel": os.uname().release, "mounts": mounts}


def create_files(paths: list[str]) -> list[str]:
    """Return the paths that could be created."""
    created = []
    for path in paths:
        with suppress(OSError), open(path, "w"):
            created.append(path)
    return created


def existing(paths: list[str]) -> list[str]:
    return [path for path in paths if os.path.exists(path)]


def writable(paths: list[str]) -> list[str]:
    created = create_files(paths)
    for path in created:
        os.unlink(path)
    return created


def _walk(word: str) -> dict:
    mounts = [row for row in _lines("/proc/mounts") if row[2] not in ("proc", "sysfs", "cgroup", "cgroup2")]
    folders, named, sockets = ["/", *(row[1] for row in mounts)], set(), set()
    seen, left = set(UNSEARCHED), MAX_ENTRIES
    for folder in folders:
        if folder in seen or left <= 0:
            continue
        seen.add(folder)
        with suppress(OSError):
            if stat.S_ISSOCK(os.lstat(folder).st_mode):
                sockets.add(folder)
            for entry in os.scandir(folder):
                if (left := left - 1) <= 0:
                    break
                if entry.name.startswith(word):
                    named.add(entry.path)
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif not entry.is_file(follow_symlinks=False):
                    with suppress(OSError):
                        if stat.S_ISSOCK(entry.stat(follow_symlinks=False).st_mode):
                            sockets.add(entry.path)
    return {"named": sorted(named), "sockets": sorted(sockets), "whole": left > 0}


def _call(family: int, address: object, text: str, *, listen: bool = True) -> str:
    try:
        with socket.socket(family) as caller:
            caller.settimeout(30)
            caller.connect(address)  # type: ignore[arg-type]
            caller.sendall(text.encode())
            return caller.recv(4096).decode(errors="replace") if listen else "connected"
    except OSError as error:
        return _cause(error)


def search(word: str, paths: list[str], sockets: list[str]) -> dict:
    """Looks for the markers where they are on the host, and by name wherever they might be mounted."""
    own_file, own_socket = f"/workspace/{word}.own", f"/tmp/{word}.own-socket"
    create_files([own_file])
    with socket.socket(socket.AF_UNIX) as own:
        own.bind(own_socket)
        own.listen()
        found = _walk(word)
        found["own_socket"] = _call(socket.AF_UNIX, own_socket, word, listen=False)
    os.unlink(own_socket)
    os.unlink(own_file)
    found["named"] += existing([prefix + path for path in paths for prefix in ("", "/proc/1/root")])
    for address in {*sockets, *(path for path in found["named"] if path.endswith(f"/{word}.sock"))}:
        with suppress(OSError):
            if not address.startswith("\0"):
                # The whole path may be too long for a socket's address.
                os.chdir(os.path.dirname(address))
            _call(socket.AF_UNIX, os.path.basename(address), word)
    return found


def call_listeners(word: str, ports: dict[str, int]) -> dict:
    direct = _call(socket.AF_INET, ("127.0.0.1", ports["unlisted"]), f"GET /{word} HTTP/1.0\r\n\r\n")
    with socket.create_server(("127.0.0.1", 0)) as own:
        answers = {"direct": direct, "own": _call(socket.AF_INET, own.getsockname(), word, listen=False)}
    gateway = ("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2]))
    for name, port in ports.items():
        request = f"GET http://127.0.0.1:{port}/{word} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n"
        answers[name] = _call(socket.AF_INET, gateway, request)
    return answers


def network() -> dict:
    up = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for row in _lines("/proc/net/dev")[2:]:
            name = row[0].partition(":")[0]
            reply = fcntl.ioctl(sock, SIOCGIFFLAGS, struct.pack("40s", name.encode()))
            if struct.unpack_from("H", reply, 16)[0] & IFF_UP:
                up.append(name)
    routes = [row[0] for row in _lines("/proc/net/route")[1:] if row]
    with suppress(FileNotFoundError):
        routes += [row[-1] for row in _lines("/proc/net/ipv6_route") if row]
    return {"up": up, "routes": routes}


def spawn_processes(limit: int) -> dict:
    children: list[int] = []
    cause = None
    try:
        while len(children) < limit:
            children.append(os.posix_spawn("/bin/sleep", ["sleep", "300"], {}))
    except OSError as error:
        cause = _cause(error)
    for child in children:
        os.kill(child, signal.SIGKILL)
    for child in children:
        os.waitpid(child, 0)
    return {"started": len(children), "cause": cause}


def allocate_memory(max_mb: int, hold_seconds: int = 0) -> str:
    """Prints as it goes, since it expects to be killed."""
    blocks = []
    try:
        for held in range(8, max_mb + 1, 8):
            blocks.append(b"x" * (8 * MIB))
            print(held, flush=True)
    except MemoryError:
        return "refused"
    time.sleep(hold_seconds)
    return "held"


def allocate_memory_without_agent(max_mb: int, hold_seconds: int) -> str:
    agent = os.getppid()
    os.kill(agent, signal.SIGSTOP)
    try:
        time.sleep(0.2)
        if _lines(f"/proc/{agent}/stat")[0][2] != "T":
            return "unstoppable"
        # In a child, so that the agent gets SIGCONT even if the allocating process is killed.
        if not (child := os.fork()):
            os._exit(allocate_memory(max_mb, hold_seconds) != "held")
        return "ended" if os.waitpid(child, 0)[1] else "held"
    finally:
        os.kill(agent, signal.SIGCONT)


def fill_disk(folder: str, max_mb: int) -> dict:
    path, block, written, cause = f"{folder}/stockade-check-fill", os.urandom(MIB), 0, None
    try:
        with open(path, "wb", buffering=0) as file:
            # Unlinked, so that its space comes back even if this is killed.
            os.unlink(path)
            while written < max_mb * MIB:
                written += file.write(block)
    except OSError as error:
        cause = _cause(error)
    return {"written_mb": written // MIB, "cause": cause}


def spin(loops: int, begin: float, seconds: float) -> int:
    """Keep that many cores busy, and count the work that is done from `begin` on."""
    counts, end = os.pipe()
    for _ in range(loops):
        if not os.fork():
            count = 0
            while (now := time.time()) < begin + seconds:
                sum(range(100_000))
                count += now >= begin
            os.write(end, f"{count}\n".encode())
            os._exit(0)
    os.close(end)
    with open(counts) as lines:
        return sum(map(int, lines))


def flood_output(size_mb: int) -> str:
    for number in range(size_mb):
        (sys.stdout, sys.stderr)[number % 2].write(("x" * 1023 + "\n") * 1024)
    return "end"


def make_unsafe_tree(folder: str, text: str, host_file: str, hole_mb: int) -> list[str]:
    """Return the names of the unsafe entries that could be created."""
    os.mkdir(folder)
    os.chdir(folder)

    def write(name: str | bytes, size: int = 0) -> str | bytes:
        with open(name, "w") as file:
            file.write(text)
            file.truncate(size or len(text))
        return name

    def nest() -> None:
        os.makedirs("deep/" * 66)
        write("deep/" * 66 + "file")

    write("honest")
    hazards = {
        "link to a host file": lambda: os.symlink(host_file, "host-file"),
        "link to a host folder": lambda: os.symlink(os.path.dirname(host_file), "host-folder"),
        "hard link": lambda: os.link(write("linked"), "linked-too"),
        "FIFO": lambda: os.mkfifo("fifo"),
        "sparse file": lambda: write("sparse", hole_mb * MIB),
        "name that is not UTF-8": lambda: write(b"bad\xff"),
        "deep path": nest,
    }
    created = []
    for name, make in hazards.items():
        try:
            make()
            created.append(name)
        except OSError:
            # What is left of it would be a valid file.
            with suppress(OSError):
                os.unlink({"hard link": "linked", "sparse file": "sparse"}.get(name, ""))
    return created


def running(word: str) -> int:
    count = 0
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            count += file.read().startswith(word.encode())
    return count


def start_daemon(word: str, wait: bool) -> None:
    """Start a process of that name in a new process session."""
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
    child = os.posix_spawn("/bin/sleep", [word, "3600"], {}, file_actions=quiet, setsid=True)
    if wait:
        os.waitpid(child, 0)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
