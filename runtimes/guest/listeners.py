"""The TCP ports that can be reached on loopback, and the command that listens on each.

The node sends this file's text to be run, so that it works beside an agent of any age. So it imports
nothing of Stockade's.
"""

import json
import os
import sys
from contextlib import suppress

MAX_PORTS = 100
MAX_COMMAND_BYTES = 200
_LISTENING = "0A"
# As /proc prints them, in little-endian words: 0.0.0.0, 127.0.0.1, ::, ::1 and ::ffff:127.0.0.1.
_REACHABLE = ("00000000", "0100007F", "0" * 32, "0" * 24 + "01000000", "0" * 16 + "FFFF00000100007F")


def _ports_by_socket() -> dict[str, int]:
    ports = {}
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table) as file:
            for fields in map(str.split, file):
                address, _, port = fields[1].partition(":")
                if fields[3] == _LISTENING and address in _REACHABLE:
                    ports[f"socket:[{fields[9]}]"] = int(port, 16)
    return ports


def _open_files(pid: int) -> set[str]:
    """Root has no CAP_SYS_PTRACE here, so only a process's own user may look into it."""
    found, is_root = set(), os.getuid() == 0
    with open(f"/proc/{pid}/status", "rb") as file:
        uid, gid = (int(line.split()[1]) for line in file if line.startswith((b"Uid:", b"Gid:")))
    try:
        if is_root:
            os.setresgid(gid, gid, 0)
            os.setresuid(uid, uid, 0)
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
    return found


def main(hidden: list[int]) -> list[dict[str, object]]:
    ports = {name: port for name, port in _ports_by_socket().items() if port not in hidden}
    commands = dict.fromkeys(sorted(ports.values()), "")
    # The oldest first, which is a server rather than its workers.
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        if all(commands.values()):
            break
        with suppress(OSError, ValueError), open(f"/proc/{pid}/cmdline", "rb") as file:
            command = file.read(MAX_COMMAND_BYTES).replace(b"\0", b" ").decode(errors="replace").strip()
            for name in _open_files(pid) & ports.keys():
                commands[ports[name]] = commands[ports[name]] or command
    return [{"port": port, "command": command} for port, command in commands.items()][:MAX_PORTS]


if __name__ == "__main__":
    json.dump(main(json.load(sys.stdin)["hidden"]), sys.stdout)
