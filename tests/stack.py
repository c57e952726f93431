"""A real installation for tests: `stockade up` on a data folder and a port of its own."""

import asyncio
import functools
import hashlib
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx

from console.common import data_folder
from runtimes import drivers
from runtimes.base.durable import sync_path
from runtimes.base.layout import Layout
from runtimes.drivers import cgroup_tree
from runtimes.storage.pool import Pool
from tests.client import TRUSTS_NONE, Client, eventually
from tests.servers import CA

ROOT = Path(__file__).resolve().parent.parent


def shared_store():
    if not os.environ.get("STOCKADE_IMAGES"):
        raise RuntimeError("Run the tests with scripts/test, or set STOCKADE_IMAGES to a prepared store.")
    return Path(os.environ["STOCKADE_IMAGES"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def runtime_on(layout, driver="gvisor"):
    return drivers.host_of(driver).prepare(layout, print)


def remove_installation(layout):
    """Leave no sandbox, mount or cgroup, whatever state a test left them in."""

    async def destroy_all():
        for driver in drivers.DRIVERS:
            if (layout.node / driver).exists():
                runtime = await asyncio.to_thread(runtime_on, layout, driver)
                await runtime.recover()
                for session in await runtime.sessions():
                    await runtime.destroy(session)

    # In a thread, since a browser's event loop may be running in this one.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, destroy_all()).result()
    Pool(layout.node).detach()
    shutil.rmtree(layout.data)


@functools.cache
def _first_run():
    """A migrated database and an operator's token in it. Making them anew would take seconds each time."""
    with tempfile.TemporaryDirectory() as data:
        env = {"PATH": os.environ["PATH"], "STOCKADE_DATA": data}
        token = subprocess.check_output(
            [sys.executable, "-m", "console.cli", "token"], cwd=ROOT, env=env, text=True
        )
        with closing(sqlite3.connect(Path(data, "stockade.sqlite3"))) as database:
            return database.serialize(), token.strip()


class Stack:
    """Keyword arguments are settings: `Stack(IDLE_SECONDS=2)` sets STOCKADE_IDLE_SECONDS."""

    def __init__(self, data=None, **settings):
        data = data or Path(tempfile.mkdtemp(prefix="stockade-", dir="/var/tmp"))
        data.mkdir(exist_ok=True)
        self.layout = Layout(data, shared_store())
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("STOCKADE_", "DJANGO_"))
        }
        self.env = {name: value for name, value in self.env.items() if not name.lower().endswith("_proxy")}
        self.env["PYTHONPATH"] = str(ROOT / "tests/resolver")
        # Not in the data folder, whose disk a test may fill.
        self._log = Path(tempfile.mkdtemp(prefix="stockade-log-")) / "up.log"
        CA.cert_pem.write_to_path(extra_ca := self._log.with_name("test-ca.pem"))
        settings = {
            "DATA": self.layout.data,
            "IMAGES": self.layout.images,
            "EXTRA_CA": extra_ca,
            "SPARES": 0,
            "STRICT_LOCKS": 1,
            "GVISOR_URL": "none",
            "RUNSC": os.environ.get("STOCKADE_RUNSC", ""),
        } | settings
        self.env |= {f"STOCKADE_{name}": str(value) for name, value in settings.items()}
        # The checkout that it runs.
        self.code = ROOT
        self._process = None
        self._operator = self._token = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            if self._process:
                self.kill_supervisor()
                self._kill_children()
        finally:
            shutil.rmtree(self._log.parent)
            remove_installation(self.layout)

    def kill_supervisor(self):
        self._process.kill()
        self._process.wait()

    def cgroups(self):
        """This installation's, the deepest first."""
        name = f"stockade-{hashlib.sha256(bytes(self.layout.node)).hexdigest()[:12]}"
        tops = [top for depth in ("", "*/") for top in Path("/sys/fs/cgroup").glob(depth + name)]
        in_scope = Path("/sys/fs/cgroup/system.slice", f"{name}.scope").glob("?" * 32)
        return [*in_scope, *(path for top in tops for path in top.glob("*/")), *tops]

    def sandbox_processes(self):
        """Its sandboxes, and the programs that its node has run, each of which names the node's folder."""
        found = {int(pid) for path in self.cgroups() for pid in (path / "cgroup.procs").read_text().split()}
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                if bytes(self.layout.node) in path.read_bytes():
                    found.add(int(path.parent.name))
        return found

    def kill_everything(self):
        """Leave what a reboot would: no process and no cgroup."""

        def all_gone():
            with suppress(OSError):
                for pid in self.sandbox_processes():
                    os.kill(pid, signal.SIGKILL)
                for path in self.cgroups():
                    for name, thawed in (("freezer.state", "THAWED"), ("cgroup.freeze", "0")):
                        if (path / name).exists():
                            (path / name).write_text(thawed)
                for path in self.cgroups():
                    path.rmdir()
                return not self.sandbox_processes()
            return False

        self._kill_children()
        eventually(all_gone)

    def _kill_children(self):
        for name in ("web", "worker", "node"):
            if pid := self.pid(name):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                eventually(lambda pid=pid: not is_alive(pid))

    def start(self, *arguments):
        if not self.layout.database.exists() and "STOCKADE_DATABASE_URL" not in self.env:
            database, self._token = _first_run()
            self.layout.database.write_bytes(database)
            # SQLite flushes a database that it creates. Unflushed, this copy would be lost in a power cut.
            sync_path(self.layout.database)
        ready = self.log.count("Stockade is running")
        command = [sys.executable, "-m", "console.cli", "up", "--port", str(self.port), *arguments]
        with open(self._log, "a") as log:
            self._process = subprocess.Popen(
                command, cwd=self.code, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        eventually(
            lambda: self.log.count("Stockade is running") > ready or self._process.poll() is not None, 120
        )
        assert self._process.poll() is None, self.log

    def stop(self):
        """As Ctrl-C does: running sessions are suspended, unless it was started with --keep-running."""
        self._process.terminate()
        assert self._process.wait(120) == 0, self.log
        self._process = None

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def pid(self, name):
        started = re.findall(rf"started {name} \(pid (\d+)\)", self.log)
        return int(started[-1]) if started else None

    def kill(self, name):
        """SIGKILL web, node or worker, and wait until `up` has started it again."""
        pid = self.pid(name)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: self.pid(name) != pid and self._healthy(), 60)

    @contextmanager
    def no_writers(self):
        with closing(sqlite3.connect(self.layout.database, timeout=30)) as database:
            database.execute("BEGIN IMMEDIATE")
            yield

    def has_stalled_writers(self):
        """Not within `no_writers`, where a stopped process has no lock."""
        return False

    @contextmanager
    def paused(self, name):
        """Stop web, node or worker for a while, at a moment when it holds none of the database's locks."""
        pid = self.pid(name)

        def stop():
            with self.no_writers():
                os.kill(pid, signal.SIGSTOP)
                eventually(
                    lambda: all(_state_of(task) == "T" for task in Path(f"/proc/{pid}/task").iterdir())
                )
                if stalled := self.has_stalled_writers():
                    os.kill(pid, signal.SIGCONT)
            return not stalled

        eventually(stop)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def is_ready(self):
        up = all(data_folder.is_ready(self.layout, name, self.pid(name)) for name in ("web", "worker"))
        return up and self._healthy()

    def _healthy(self):
        try:
            return httpx.get(f"{self.url}/healthz", trust_env=False, verify=TRUSTS_NONE).status_code == 200
        except httpx.TransportError:
            return False

    def cli(self, *arguments):
        command = [sys.executable, "-m", "console.cli", *arguments]
        return subprocess.run(
            command, cwd=self.code, env=self.env, capture_output=True, text=True, check=True
        ).stdout.strip()

    @property
    def operator(self):
        self._operator = self._operator or Client(
            self.url, self._token or self.cli("token"), "operator", "default"
        )
        return self._operator

    def tenant(self, exports="open", **fields):
        slug = f"t{uuid.uuid4().hex[:8]}"
        self.operator.ok("POST", "/tenants", slug=slug, exports=exports, **fields)
        return slug

    def runtime_class(self, driver="gvisor", **fields):
        name = f"c{uuid.uuid4().hex[:8]}"
        self.operator.ok("POST", "/runtime-classes", name=name, driver=driver, **fields)
        return name

    def member(self, tenant, role="member", **fields):
        """A new person in a tenant, as a client with their token."""
        username = f"{role}-{uuid.uuid4().hex[:8]}"
        self.operator.ok("POST", f"/tenants/{tenant}/members", username=username, role=role, **fields)
        token = self.operator.ok("POST", f"/tenants/{tenant}/tokens", username=username)
        return Client(self.url, token["token"], username, tenant, token["id"])

    def allow(self, tenant, server):
        """Let a tenant reach one of the test's own servers, which are all on loopback."""
        return self.operator.ok(
            "POST", f"/egress-rules?tenant={tenant}", host=server.host, port=server.port, private=True
        )

    def host_processes(self, session_id):
        """The host's processes that belong to a session."""
        found = []
        for path in Path("/proc").glob("[0-9]*/cgroup"):
            with suppress(OSError):
                if uuid.UUID(session_id).hex in path.read_text() and is_alive(int(path.parent.name)):
                    found.append(int(path.parent.name))
        return found

    def cpu_seconds(self, session_id):
        return cgroup_tree.tree_of(self.layout.node).group(uuid.UUID(session_id).hex).cpu_seconds()

    def kill_sandbox(self, session_id):
        for pid in self.host_processes(session_id):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: not self.host_processes(session_id))

    def host_traces(self, session_id):
        """The processes, mounts, loop devices and cgroups that a session holds on the host."""
        name = uuid.UUID(session_id).hex
        mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if name in line]
        loops = [
            line for line in subprocess.getoutput("losetup --list --noheadings").splitlines() if name in line
        ]
        cgroups = [
            path for depth in ("", "*/") for path in Path("/sys/fs/cgroup").glob(f"{depth}stockade-*/{name}")
        ]
        return self.host_processes(session_id) + mounts + loops + cgroups

    def node_folder(self, session_id):
        return self.layout.node / "sessions" / uuid.UUID(session_id).hex


def _state_of(process):
    try:
        return (process / "stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


def is_alive(pid):
    return _state_of(Path(f"/proc/{pid}")) != "Z"


def resident_mb(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
