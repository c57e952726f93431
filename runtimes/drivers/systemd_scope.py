"""A cgroup that systemd delegates: a transient scope, which lasts for as long as any process is in it.

It is not the node's own unit. A terminal's would end with the login, and before systemd 254 a service
cannot start again while its cgroup has children with controllers.
"""

import select
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from runtimes.base.errors import RuntimeFailure
from runtimes.base.programs import ENVIRONMENT

SLICE = "system.slice"
START_SECONDS = 60
_PROPERTIES = (
    "Delegate=yes",
    "TasksMax=infinity",
    # At shutdown it stops after whatever may suspend its sandboxes, and before their volumes are unmounted.
    "Before=basic.target",
    "After=local-fs.target",
    # A frozen sandbox would hold up the shutdown.
    "KillSignal=SIGKILL",
)


def cpu_weight_v2(weight: float) -> int:
    """A multiple of the default, in the units of cgroup v2 and systemd."""
    return min(max(round(weight * 100), 1), 10_000)


def systemd_owns_cgroups() -> bool:
    with suppress(OSError):
        return (
            Path("/run/systemd/system").is_dir() and Path("/proc/1/cgroup").read_text() == "0::/init.scope\n"
        )
    return False


class Scope:
    """While it is held, a `cat` in it reads a pipe from this process, and so ends when this process does."""

    def __init__(self, root: Path, name: str, cpu_weight: float) -> None:
        self._weight_property = f"CPUWeight={cpu_weight_v2(cpu_weight)}"
        self._unit, self.path = f"{name}.scope", f"/{SLICE}/{name}.scope"
        self._folder = root / SLICE / self._unit
        self._holder: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    @property
    def is_held(self) -> bool:
        return self._holder is not None and self._holder.poll() is None

    def hold(self) -> None:
        """Start it, or join the one that an earlier node's sandboxes have kept alive. This blocks."""
        with self._lock:
            if self.is_held:
                return
            self.release()
            try:
                self._holder = self._start_holder()
            except OSError as error:
                raise RuntimeFailure(f"systemd did not delegate the cgroup {self._unit}: {error}") from error

    def release(self) -> None:
        if holder := self._holder:
            self._holder = None
            _end(holder)

    def _start_holder(self) -> subprocess.Popen[bytes]:
        holder = subprocess.Popen(
            [*(self._set_weight_then() if self._folder.exists() else self._systemd_run()), "cat"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env=ENVIRONMENT,
            start_new_session=True,
        )
        try:
            _wait_for_echo(holder)
            # A cgroup with processes of its own cannot give controllers to its children.
            (leaf := self._folder / "holder").mkdir(exist_ok=True)
            (leaf / "cgroup.procs").write_text(str(holder.pid))
        except OSError:
            _end(holder)
            raise
        return holder

    def _set_weight_then(self) -> list[str]:
        """An earlier release gave the scope no weight. A refusal must not prevent adoption."""
        command = f"systemctl set-property --runtime {self._unit} {self._weight_property}"
        return ["sh", "-c", f'{command} </dev/null; exec "$0"']

    def _systemd_run(self) -> list[str]:
        return [
            *("systemd-run", "--scope", "--quiet", "--collect", f"--unit={self._unit}", f"--slice={SLICE}"),
            "--description=Stockade's sandboxes",
            *(f"--property={each}" for each in (*_PROPERTIES, self._weight_property)),
        ]


def _wait_for_echo(holder: subprocess.Popen[bytes]) -> None:
    assert holder.stdin
    assert holder.stdout
    # If it has failed already, its output says why.
    with suppress(BrokenPipeError):
        holder.stdin.write(b"held\n")
    said = b""
    while not said.endswith(b"held\n"):
        if not select.select([holder.stdout], [], [], START_SECONDS)[0]:
            raise TimeoutError(f"It did not answer in {START_SECONDS} s.")
        if not (more := holder.stdout.read(4096)):
            raise OSError(said.decode(errors="replace").strip() or "systemd-run ended without a word.")
        said += more


def _end(holder: subprocess.Popen[bytes]) -> None:
    with holder:
        holder.kill()
