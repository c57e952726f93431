"""Running the host's own programs during set-up."""

import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

Progress = Callable[[str], None]

# An ordinary user's PATH lacks these, and so may that of a service.
SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
LINES_IN_ERROR = 15
INSTALL_SCALE = "In the checkout, run: .venv/bin/pip install --no-deps -r requirements/scale.txt"


class SetupError(Exception):
    """Set-up cannot go on. The message names the cause and the fix."""


def search_path() -> str:
    folders = [*os.environ.get("PATH", "").split(os.pathsep), *SYSTEM_FOLDERS]
    # A relative entry would have root run whatever lies in the current folder.
    return os.pathsep.join(dict.fromkeys(folder for folder in folders if os.path.isabs(folder)))


def find_tool(name: str) -> Path | None:
    found = shutil.which(name, path=search_path())
    return Path(found) if found else None


def without_credentials(text: str) -> str:
    """Drop the user name and password from every URL in `text`."""
    return re.sub(r"://[^/\s]*@", "://", text)


def run_tool(
    argv: Sequence[str | Path],
    *,
    purpose: str,
    cwd: Path | None = None,
    env: dict[str, str] | None = None,
    on_line: Progress | None = None,
) -> str:
    """Return all that a program printed. `purpose` completes the sentence "Could not ..."."""
    environment = os.environ | {"PATH": search_path(), "LC_ALL": "C.UTF-8"}
    environment |= {"DEBIAN_FRONTEND": "noninteractive"} | (env or {})
    try:
        process = subprocess.Popen(
            argv,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            umask=0o022,
        )
    except OSError as error:
        raise SetupError(f"Could not {purpose}: cannot run {argv[0]} ({error.strerror}).") from error
    lines = []
    with process:
        assert process.stdout is not None
        try:
            for line in process.stdout:
                lines.append(without_credentials(line))
                if on_line:
                    on_line(lines[-1].rstrip())
        except BaseException:
            process.kill()
            raise
    if process.returncode != 0:
        ending = "".join(f"  {line}" for line in deque(lines, LINES_IN_ERROR)).rstrip()
        raise SetupError(f"Could not {purpose} (exit status {process.returncode}):\n{ending}")
    return "".join(lines)
