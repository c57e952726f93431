"""Whether everyday tools work in an image under a class. No trial needs the network."""

import shlex
from typing import NamedTuple

from console.check.api import Json
from console.check.sandbox import Sandbox, describe_exit

LIMITS = {"cpus": 1, "memory_mb": 512, "disk_mb": 256, "processes": 128, "output_mb": 4}
_MISSING_STATUS = 97


class Trial(NamedTuple):
    # Tests that the image has the tool. None runs it, or a broken runtime would look like a missing tool.
    needs: dict[str, str]
    script: str


def _program(name: str) -> dict[str, str]:
    return {name: f"command -v {name}"}


def _module(name: str) -> dict[str, str]:
    # Only this exit status means missing: a Python that crashes goes on to fail the trial.
    code = f"import importlib.util as u; exit(0 if u.find_spec('{name}') else {_MISSING_STATUS})"
    return _program("python3") | {f"Python's {name}": f'python3 -c "{code}"; [ $? != {_MISSING_STATUS} ]'}


def _python(code: str, needs: dict[str, str] | None = None) -> Trial:
    return Trial(needs or _program("python3"), f"python3 -c {shlex.quote(code)}")


def _system_call(call: str) -> Trial:
    start = "import ctypes, os; libc = ctypes.CDLL(None, use_errno=True)"
    return _python(f"{start}\nif {call} < 0: exit(os.strerror(ctypes.get_errno()))", _module("_ctypes"))


_SOURCE_BUILD = """
mkdir sample-1
cat > sample-1/pyproject.toml <<END
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
END
cat > sample-1/backend.py <<'END'
import zipfile

def build_wheel(folder, *_, **__):
    name, info = "sample-1-py3-none-any.whl", "sample-1.dist-info"
    with zipfile.ZipFile(folder + "/" + name, "w") as wheel:
        wheel.writestr("sample.py", "answer = %d" % (6 * 7))
        wheel.writestr(info + "/METADATA", "Metadata-Version: 2.1\\nName: sample\\nVersion: 1\\n")
        wheel.writestr(info + "/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(info + "/RECORD", "")
    return name
END
python3 -m pip install -q --no-index --no-cache-dir --disable-pip-version-check --target site ./sample-1
cd site; python3 -c 'import sample; assert sample.answer == 42'
"""
_GIT = """
git init -q first; cd first; echo text > file; git add file
git -c user.name=check -c user.email=check@example.com commit -qm first
git gc -q; git clone -q . ../second; git -C ../second fsck; [ "$(cat ../second/file)" = text ]
"""
_COMPILER = """
printf '#include <stdio.h>\\nint main(void) { printf("%%d", 6 * 7); return 0; }\\n' > main.c
cc -o main main.c; [ "$(./main)" = 42 ]
"""
_SQLITE = """
import sqlite3
first, second = (sqlite3.connect("db", timeout=0, isolation_level=None) for _ in range(2))
assert first.execute("pragma journal_mode=wal").fetchone() == ("wal",), "no WAL"
first.executescript("create table t(n); insert into t values (42); begin immediate")
assert second.execute("select n from t").fetchall() == [(42,)], "a commit was lost"
try:
    second.execute("begin immediate")
except sqlite3.OperationalError:
    exit()
exit("two writers held the lock")
"""
_UNITTEST = """
cat > test_sample.py <<END
import unittest
class Sample(unittest.TestCase):
    def test_right(self): self.assertEqual(6 * 7, 42)
    def test_wrong(self): self.assertEqual(6 * 7, 41)
END
python3 -m unittest > log 2>&1 || true
grep -q 'Ran 2 tests' log && grep -q 'failures=1)' log || { cat log >&2; exit 1; }
"""
_NODE = """
echo 'require("node:test")("sum", () => require("fs").writeFileSync("ran", ""))' > sample.test.js
node --test sample.test.js; [ -e ran ]
"""
_TTY = """
import os, pty
child, terminal = pty.fork()
if not child:
    os.open("/dev/tty", os.O_RDWR)
    os._exit(0)
exit("/dev/tty cannot be opened" if os.waitpid(child, 0)[1] else 0)
"""

TRIALS = {
    "pip source build": Trial(_module("pip"), _SOURCE_BUILD),
    "git": Trial(_program("git"), _GIT),
    "C compiler": Trial(_program("cc") | {"stdio.h": "[ -e /usr/include/stdio.h ]"}, _COMPILER),
    "sqlite": _python(_SQLITE, _module("_sqlite3")),
    "unittest": Trial(_module("unittest") | _program("grep"), _UNITTEST),
    "node --test": Trial(_program("node"), _NODE),
    "/dev/tty": _python(_TTY),
    "inotify": _system_call("libc.inotify_add_watch(libc.inotify_init(), b'.', 256)"),
    "io_uring": _system_call("libc.syscall(425, 1, ctypes.create_string_buffer(120))"),
    "user namespaces": _system_call("libc.unshare(0x10000000)"),
    "extended attributes": _python("import os; os.setxattr('.', 'user.check', b'1')"),
    "running from /tmp": Trial(
        {}, "echo '#!/bin/sh' > /tmp/check-run; chmod +x /tmp/check-run; /tmp/check-run"
    ),
}


def try_all(sandbox: Sandbox) -> list[Json]:
    results = [
        {"name": name, **_run_trial(sandbox, number, TRIALS[name])} for number, name in enumerate(TRIALS)
    ]
    if sandbox.runtime_class["allows_root"]:
        installing = _run_trial(sandbox, len(TRIALS), Trial({}, ": > /etc/stockade-check"), user="root")
    else:
        installing = {"status": "unsupported", "detail": "The class allows no root."}
    return [*results, {"name": "changing the system as root", **installing}]


def _run_trial(sandbox: Sandbox, number: int, trial: Trial, user: str = "user") -> Json:
    lines = [
        f"{{ {test}; }} >/dev/null || {{ echo {shlex.quote(name)}; exit {_MISSING_STATUS}; }}"
        for name, test in trial.needs.items()
    ]
    script = "\n".join([*lines, f"set -e; mkdir trial-{number}; cd trial-{number}", trial.script])
    command = sandbox.run("/bin/sh", "-c", script, user=user)
    if command["exit_code"] == 0:
        return {"status": "works", "detail": ""}
    if command["exit_code"] == _MISSING_STATUS:
        return {"status": "missing", "detail": f"The image lacks {command['stdout'].strip()[:100]}."}
    return {"status": "unsupported", "detail": describe_exit(command)}
