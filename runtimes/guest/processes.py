"""Starting, finding and ending processes.

Every command gets a mark, kept as its soft RLIMIT_RSS, which no kernel acts on. All descendants inherit it,
through setsid, a double fork and `env -i` alike, and /proc shows it. That is how a cancel finds them.
"""

import fcntl
import itertools
import os
import resource
import signal
import subprocess
import termios
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from runtimes.guest import dev_tty, image, proxy
from runtimes.guest.accounts import WORKSPACE, Account, acting_as, switched_to
from runtimes.guest.loop import loop
from runtimes.guest.streams import Message, Refused

FIRST_MARK = 1 << 50
TERM_GRACE_SECONDS = 1.0
# In steps of 1024, since bash's ulimit counts in KiB.
_marks = itertools.count(FIRST_MARK, 1024)
_on_exit: dict[int, Callable[[int], object]] = {}


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    session: int
    resident_pages: int
    mark: int


def new_mark() -> int:
    return next(_marks)


def process_ids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def read_process(pid: int) -> Process | None:
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            head, _, tail = os.read(fd, 4096).decode(errors="replace").rpartition(") ")
        finally:
            os.close(fd)
        fields = tail.split()
        numbers = (int(fields[index]) for index in (1, 3, 21, 22))
        return Process(pid, head.partition("(")[2], fields[0], *numbers)
    except (OSError, IndexError, ValueError):
        return None


def living() -> list[Process]:
    found = (read_process(pid) for pid in process_ids())
    return [process for process in found if process and process.state != "Z"]


def cpu_seconds() -> float:
    """Of every process that there has been, for a host that cannot see the sandbox's cgroup."""
    ticks = 0
    for pid in (1, *process_ids()):
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            ticks += sum(map(int, file.read().rpartition(b") ")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def environment_for(account: Account, request: Message) -> dict[str, str]:
    defaults = {"SHELL": image.shell(), "LANG": "C.UTF-8", **image.environment()}
    return {**defaults, **proxy.ENVIRONMENT, **account.environment(), **request.get("env", {})}


def directory_for(account: Account, request: Message) -> str:
    directory = os.path.join(WORKSPACE, request.get("cwd") or WORKSPACE)
    with acting_as(account):
        if not os.path.isdir(os.path.join(directory, ".")):
            raise Refused("bad_cwd", f"{directory} is not a directory that {account.name} may enter.")
    return directory


def spawn(
    argv: list[str],
    *,
    account: Account,
    cwd: str,
    env: dict[str, str],
    stdio: tuple[int, int, int],
    mark: int,
    on_exit: Callable[[int], object],
    take_terminal: bool = False,
) -> int:
    """Start a program in a session of its own, and return its pid.

    One that cannot run exits with 126 or 127, as in a shell, and its pid is 0.
    """
    stdin, stdout, stderr = stdio
    if argv[0] == image.BASH:
        argv = [image.shell(), *argv[1:]]
    start = partial(
        subprocess.Popen,
        argv,
        cwd=cwd,
        env=env,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )
    resource.setrlimit(resource.RLIMIT_RSS, (mark, resource.RLIM_INFINITY))
    try:
        child = _start_as(account, start, take_terminal)
    except BlockingIOError:
        raise Refused("too_many_processes", "The session is at its limit of processes.") from None
    except OSError as error:
        os.write(stderr, os.fsencode(f"{argv[0][:200]}: {error.strerror}\n"))
        loop.later(0, partial(on_exit, 127 if isinstance(error, FileNotFoundError) else 126))
        return 0
    # Otherwise `subprocess` would try to reap it too.
    child.returncode = 0
    _on_exit[child.pid] = on_exit
    return child.pid


def _start_as(
    account: Account, start: Callable[..., subprocess.Popen], take_terminal: bool
) -> subprocess.Popen:
    if not take_terminal:
        # A fork of Python costs 40 ms under gVisor, and a vfork a few. But a vfork's child cannot change its
        # user, so the agent lends it the right one. The saved id that leads back to root goes at the exec.
        with suppress(BlockingIOError), switched_to(account):
            return start()
    # This fork counts against root's limit, so the user can still run `kill` when theirs is reached.
    copies = dev_tty.substitute_fds() if take_terminal else ()
    set_up = partial(_take_terminal, copies) if take_terminal else None
    return start(user=account.uid, group=account.uid, preexec_fn=set_up, pass_fds=copies)


def _take_terminal(copies: tuple[int, ...]) -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for fd in copies:
        os.dup2(0, fd)


def watch_children() -> None:
    """Reap every child, and as PID 1 every orphan."""
    wakeups, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    # gVisor lets root signal PID 1, so a stray `killall python3` would end the session.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)

    def reap() -> None:
        with suppress(BlockingIOError):
            os.read(wakeups, 4096)
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if on_exit := _on_exit.pop(found[0], None):
                    code = os.waitstatus_to_exitcode(found[1])
                    loop.later(0, partial(on_exit, code if code >= 0 else 128 - code))

    loop.readers[wakeups] = reap


def tree_of(mark: int, *, exclude: int = 0) -> set[int]:
    """The processes with a mark, and their descendants, one of which may have changed the limit."""
    running = [process for process in living() if process.pid != exclude]
    tree = {process.pid for process in running if process.mark == mark}
    while more := {process.pid for process in running if process.parent in tree} - tree:
        tree |= more
    return tree


def _is_in_group(pid: int, leader: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        return bool(leader) and os.getpgid(pid) == leader
    return False


def end_tree(mark: int, on_gone: Callable[[], object], *, leader: int = 0, exclude: int = 0) -> None:
    """Ask a command's processes to end, then make them, and call back when none is left."""
    deadline = time.monotonic() + TERM_GRACE_SECONDS

    def signal_tree(number: int) -> set[int]:
        # The group goes first and all at once: a fork loop could refill the table during a scan.
        send_signal([-leader] if leader else [], number)
        tree = tree_of(mark, exclude=exclude)
        if leader in _on_exit:
            tree.add(leader)
        # A second SIGTERM would run a program's handler twice, or cut its clean-up short.
        send_signal(
            (pid for pid in tree if number != signal.SIGTERM or not _is_in_group(pid, leader)), number
        )
        return tree

    def check() -> None:
        if time.monotonic() < deadline:
            left = signal_tree(0)
        else:
            left = signal_tree(signal.SIGSTOP)
            signal_tree(signal.SIGKILL)
        if left:
            loop.later(0.02, check)
        else:
            on_gone()

    signal_tree(signal.SIGTERM)
    loop.later(0.005, check)
