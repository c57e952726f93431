"""Web and a worker on PostgreSQL, Redis and a bucket, with real nodes, each in its own network namespace."""

import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial

from console.common import data_folder
from tests.client import eventually
from tests.nodes.network import Namespace, Relay
from tests.scale.spread import Spread
from tests.stack import Stack, free_port


class _Processes:
    """For a Stack whose processes have no supervisor."""

    def spawn(self, name, run=subprocess.Popen):
        command = ["setpriv", "--pdeathsig=KILL", sys.executable, "-m", "console.cli", name]
        with open(self._log, "a") as log:
            self.processes[name] = run(
                command, cwd=self.code, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def pid(self, name):
        process = self.processes.get(name)
        return process.pid if process and process.poll() is None else None

    def end(self, name):
        if process := self.processes.get(name):
            process.kill()
            process.wait()

    def wait_for(self, name, is_ready):
        eventually(lambda: not self.pid(name) or is_ready(), 120)
        assert self.pid(name), self.log


class Machine(_Processes, Stack):
    """A node. It knows nothing of the database, and reaches only the ports that it is given."""

    def __init__(self, fleet, name, port=None, **settings):
        self.name, self.node_port, self.processes = name, port or free_port(), {}
        listen = {"NODE_LISTEN": f"127.0.0.1:{self.node_port}", "NODE_CERTS": fleet.keys / "node"}
        super().__init__(NODE_NAME=name, **listen | settings)
        self.node_url, self._namespace = f"tls://127.0.0.1:{self.node_port}", Namespace()
        self._relays, self.is_destroyed = [], False
        self.connect(fleet)

    def connect(self, fleet):
        self._socket_inside = partial(self._namespace.inside, socket.socket)
        self.from_console = Relay(self.node_port, socket.socket, self._socket_inside)
        self._relays.append(self.from_console)
        self.to_bucket = self.let_reach(fleet.bucket.port)

    def let_reach(self, port):
        self._relays.append(relay := Relay(port, self._socket_inside, socket.socket))
        return relay

    def listen_at(self, place):
        """The console reaches it at that address and port too."""
        self._relays.append(relay := Relay(self.node_port, socket.socket, self._socket_inside, place))
        return relay

    def start(self, *, wait=True):
        self.layout.node_socket.unlink(missing_ok=True)
        self.spawn("node", partial(self._namespace.inside, subprocess.Popen))
        if wait:
            self.wait_until_listening()

    def wait_until_listening(self):
        self.wait_for("node", self.layout.node_socket.exists)

    def kill(self):
        """The node's process alone. Its sandboxes run on."""
        self.end("node")

    def power_off(self):
        self.kill()
        self.kill_everything()

    @contextmanager
    def partitioned(self):
        for relay in self._relays:
            relay.passing.clear()
        try:
            yield
        finally:
            for relay in self._relays:
                relay.passing.set()

    def destroy(self):
        """The machine and its disk."""
        if not self.is_destroyed:
            self.is_destroyed, self.last_log = True, self.log
            self.kill()
            for relay in self._relays:
                relay.close()
            self._namespace.close()
            self.__exit__()


class Fleet(_Processes, Spread):
    """Settings go to the console and to each node."""

    def __init__(self, postgres, redis, bucket, names=("a", "b"), **settings):
        self.bucket, self.prefix, self.processes, self.nodes = bucket, uuid.uuid4().hex, {}, {}
        # Other tests' nodes share this disk. Eviction would otherwise decide where a session wakes.
        settings = {"CACHE_FREE_PERCENT": 0} | settings
        super().__init__(postgres, redis, STORAGE_URL=bucket.url(self.prefix), **settings)
        self.env |= {"STOCKADE_PORT": str(self.port), "STOCKADE_NODE_URL": "none"}
        self._names, self._settings, self._machines = names, settings, ExitStack()

    def machine(self, name, kind=Machine, **settings):
        """One that has not been started."""
        self.nodes[name] = machine = kind(self, name, **self._settings | settings)
        self._machines.callback(machine.destroy)
        return machine

    def add(self, machine):
        """Returns once it can be given sessions."""
        self.operator.ok("POST", "/nodes", name=machine.name, url=machine.node_url)
        eventually(lambda: all(map(self.node(machine.name).get, ("lease_until", "host_cores"))), 60)

    def node(self, name):
        return self.operator.ok("GET", f"/nodes/{name}")

    def until_node(self, name, state, seconds=120):
        eventually(lambda: self.node(name)["state"] == state, seconds)

    def start(self):
        machines = [self.machine(name) for name in self._names]
        for machine in machines:
            machine.start(wait=False)
        self.start_console("web", "worker")
        for machine in machines:
            machine.wait_until_listening()
            self.add(machine)
        if machines:
            eventually(self._healthy, 60)

    def start_console(self, *names):
        for name in names:
            self.spawn(name)
        for name in names:
            self.wait_for(name, partial(data_folder.is_ready, self.layout, name, self.pid(name)))

    def kill(self, name):
        """SIGKILL web or the worker, and start it again."""
        self.end(name)
        self.start_console(name)

    def node_of(self, session):
        return self.nodes[session.get()["node"]]

    def allow(self, tenant, server):
        for machine in self.nodes.values():
            if not machine.is_destroyed:
                machine.let_reach(server.port)
        return super().allow(tenant, server)

    def __exit__(self, *_):
        with self._machines:
            for name in ("web", "worker"):
                self.end(name)
            super().__exit__()
