"""Runs one cell in a kernel, as a command. It runs in the agent's Python, with the standard library only.

The cell's output is its own. Records go to stderr too, each as U+001E, JSON and a newline, and the node keeps
them apart. With no arguments it creates, lists, restarts or deletes kernels.
"""

import errno
import json
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any, BinaryIO

# A file for each kernel. It outlasts the session's memory, which is how a new kernel knows of a lost one.
FOLDER = "/home/user/.local/state/stockade/kernels"
MAX_KERNELS = 64
# One more than the host takes, so that it can tell that some were left out.
MAX_RESULTS = 101
MAX_TEXT_LENGTH = 256 * 1024
MISSING = (
    "This session's python3 has no ipykernel. Start a session with the image `dev`, "
    "or run `pip install ipykernel` in this one."
)


class Failure(Exception):
    """Its arguments are an error's name and value."""


def address_of(name: str) -> str:
    return f"\0stockade-kernel-v1-{name}"


def known_kernels() -> dict[str, dict[str, Any]]:
    found = {}
    with suppress(OSError):
        for name in sorted(os.listdir(FOLDER)):
            if state := state_of(name):
                found[name] = state
    return found


def state_of(name: str) -> dict[str, Any] | None:
    with suppress(OSError, ValueError), open(f"{FOLDER}/{name}", "rb") as file:
        return dict(json.load(file))
    return None


def remember(name: str, cwd: str, *, started: bool) -> None:
    os.makedirs(FOLDER, exist_ok=True)
    with open(f"{FOLDER}/{name}", "w") as file:
        json.dump({"cwd": cwd, "started": started}, file)


def check_new(name: str, cwd: str) -> None:
    if not os.path.isdir(cwd):
        raise Failure("KernelUnavailable", f"The kernel's directory, {cwd}, does not exist.")
    if len(known_kernels().keys() - {name}) >= MAX_KERNELS:
        raise Failure("KernelUnavailable", f"A session may have {MAX_KERNELS} kernels. Delete one.")


def write(descriptor: int, text: str) -> None:
    data = memoryview(text.encode(errors="replace"))
    while data:
        data = data[os.write(descriptor, data) :]


def record(kind: str, **fields: Any) -> None:
    write(2, f"\x1e{json.dumps({'type': kind, **fields}, ensure_ascii=False)}\n")


def shortened(text: object) -> str:
    text, half = str(text), MAX_TEXT_LENGTH // 2
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:half]}\n[...]\n{text[-half:]}"


def wait_for_exit(pids: list[int]) -> None:
    """Of the executions before it, any of which may be slower to connect."""
    pause = 0.005
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            while True:
                os.kill(pid, 0)
                time.sleep(pause := min(pause * 1.2, 0.1))


def leave_command() -> None:
    """A cancel ends the command's descendants, and whatever has its mark, which is this limit."""
    resource.setrlimit(resource.RLIMIT_RSS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    if os.fork():
        os._exit(0)


def start_server(source: str, listener: socket.socket, cwd: str) -> BinaryIO:
    """Returns what it prints until its kernel is ready."""
    # Here, since it would slow every execution.
    import subprocess

    reading, writing = os.pipe()
    try:
        subprocess.run(
            ["python3", "-c", source, str(listener.fileno()), cwd],
            # In the workspace, a file such as random.py would be imported in place of the library's.
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=writing,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            preexec_fn=leave_command,
        )
    except FileNotFoundError:
        raise Failure("KernelUnavailable", MISSING) from None
    except (OSError, subprocess.SubprocessError) as error:
        raise Failure("KernelUnavailable", f"The kernel did not start: {error}") from None
    finally:
        os.close(writing)
    return open(reading, "rb")


def death_of(status: int, deleted: bool) -> Failure:
    if deleted:
        cause = "The kernel was deleted"
    elif status == -signal.SIGKILL:
        cause = "The kernel was killed, as it is when the session runs out of memory"
    else:
        cause = f"The kernel ended with {f'signal {-status}' if status < 0 else f'exit code {status}'}"
    return Failure("KernelDied", f"{cause}. Its variables are lost, and the next execution starts a new one.")


class Execution:
    def __init__(self, name: str, server_source: str) -> None:
        self._name, self._server_source = name, server_source
        self._request = json.dumps({"code": sys.stdin.read(), "env": dict(os.environ)}).encode() + b"\n"
        self._began = self._cancelled = self._failed = False
        self._results = 0

    def run(self) -> int:
        while not self._cancelled:
            with socket.socket(socket.AF_UNIX) as connection:
                start_errors = self._connect(connection)
                if self._relay(connection):
                    return int(self._failed)
            if self._began:
                raise Failure("KernelDied", "The kernel's server was killed, and its variables are lost.")
            if start_errors and not self._cancelled:
                cause = start_errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                is_missing = cause.startswith("ModuleNotFoundError")
                raise Failure(
                    "KernelUnavailable", MISSING if is_missing else f"The kernel did not start. {cause}"
                )
            # The kernel ended while this waited for its turn.
            time.sleep(0.01)
        return 1

    def _cwd(self) -> str:
        return str((state_of(self._name) or {}).get("cwd") or os.getcwd())

    def _connect(self, connection: socket.socket) -> BinaryIO | None:
        """Whoever can bind the address starts the server. Others may connect while it starts."""
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(address_of(self._name))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                connection.connect_ex(address_of(self._name))
                return None
            listener.listen(128)
            connection.connect(address_of(self._name))
            check_new(self._name, cwd := self._cwd())
            return start_server(self._server_source, listener, cwd)

    def _relay(self, connection: socket.socket) -> bool:
        """Returns whether the cell ran to its end."""

        def cancel(*_: object) -> None:
            self._cancelled = True
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

        signal.signal(signal.SIGTERM, cancel)
        with suppress(OSError), connection.makefile("rb") as lines:
            connection.sendall(b'{"delete": false}\n')
            if lines.readline():
                connection.sendall(self._request)
            for line in lines:
                if line.endswith(b"\n") and self._pass_on(json.loads(line)):
                    return True
        return False

    def _pass_on(self, message: dict[str, Any]) -> bool:
        match message:
            case {"type": "began", "new": new}:
                self._began = True
                record("began", reset=new and (state_of(self._name) or {}).get("started") is True)
                # A full disk must not keep code from running.
                with suppress(OSError):
                    if new:
                        remember(self._name, self._cwd(), started=True)
            case {"type": "stream", "name": "stderr", "text": str(text)}:
                write(2, text.replace("\x1e", r"\x1e"))
            case {"type": "stream", "text": str(text)}:
                write(1, text)
            case {"type": "result", "main": main, "data": dict(data)} if self._results < MAX_RESULTS:
                self._results += 1
                record(
                    "result",
                    main=main,
                    text=shortened(data.get("text/markdown") or data.get("text/plain", "")),
                    html=str(data.get("text/html", "")),
                    image=str(data.get("image/png") or data.get("image/jpeg", "")),
                )
            case {"type": "error", "content": {"ename": name, "evalue": value, "traceback": list(lines)}}:
                self._failed, traceback = True, shortened("\n".join(map(str, lines)))
                record("error", name=shortened(name), value=shortened(value), traceback=traceback)
            case {"type": "died", "status": status, "deleted": deleted}:
                raise death_of(status, deleted)
            case {"type": "ended", "count": count}:
                record("ended", count=count)
                return True
        return False


def execute(name: str, earlier_pids: str, server_source: str) -> int:
    wait_for_exit(json.loads(earlier_pids))
    try:
        return Execution(name, server_source).run()
    except Failure as failure:
        record("error", name=failure.args[0], value=failure.args[1], traceback="")
        record("ended", count=None)
        return 1


def stop(name: str) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(address_of(name)):
            return False
        with suppress(OSError):
            connection.sendall(b'{"delete": true}\n')
            connection.recv(1)
    return True


def manage(action: str, name: str, cwd: str) -> dict[str, Any]:
    state = state_of(name) if name else None
    try:
        if action == "create":
            check_new(name, cwd)
            remember(name, cwd, started=False)
        elif action != "list" and not (stop(name) or state):
            return {"error": "not_found"}
        elif action == "restart" and state:
            remember(name, state["cwd"], started=False)
        elif action == "delete":
            with suppress(FileNotFoundError):
                os.unlink(f"{FOLDER}/{name}")
    except Failure as failure:
        return {"error": "refused", "detail": failure.args[1]}
    return {"kernels": {name: str(state.get("cwd")) for name, state in known_kernels().items()}}


if __name__ == "__main__":
    if sys.argv[1:]:
        os._exit(execute(*sys.argv[1:]))
    print(json.dumps(manage(**json.load(sys.stdin))))
