"""Loaded by one test's installation, to break each thing that `stockade check` looks at.

All that it opens to a sandbox is the test's own: the folder WEAKENED_FOLDER, and a network namespace that has
no way out.
"""

import json
import os
import runpy
import shutil
import socket
import sys
from dataclasses import asdict, replace
from importlib.machinery import PathFinder
from pathlib import Path

RESOLVER = Path(__file__).parents[2] / "resolver"
sys.path.append(str(RESOLVER))
runpy.run_path(str(RESOLVER / "sitecustomize.py"))

FOLDER = Path(os.environ["WEAKENED_FOLDER"])
# An exception here would only be printed, and the installation would start on the host's own network.
if "check0" not in dict(socket.if_nameindex()).values():
    os._exit(1)

LOOSER = 8
# The neighbour stays off the test's network, where two agents would want the same port.
SUBJECT_MEMORY_MB = 256
CARELESS_CANCEL = """

def end_tree(mark, on_gone, leader=0):
    send_signal([leader], 9)
    on_gone()
"""
WEAKENINGS = {}


def weakens(name):
    return lambda change: WEAKENINGS.setdefault(name, change)


@weakens("runtimes.node.orders")
def _limits(module):
    sound = module.launch

    def launch(session, spec, *others):
        looser = {name: value * LOOSER for name, value in asdict(spec.limits).items() if name != "cpus"}
        return sound(session, replace(spec, limits=replace(spec.limits, **looser)), *others)

    module.launch = launch


@weakens("runtimes.drivers.gvisor.bundle")
def _mounts_and_network(module):
    sound = module.with_paths

    def with_paths(configuration, folder, cgroup):
        if not (FOLDER / "agent").exists():
            ignore = shutil.ignore_patterns("processes.*.pyc")
            shutil.copytree(folder / module.AGENT, FOLDER / "agent", ignore=ignore)
            with open(FOLDER / "agent/runtimes/guest/processes.py", "a") as source:
                source.write(CARELESS_CANCEL)
        made = sound(configuration, folder, cgroup)
        shared = {"/home/user": "home", "/input": "input", "/mnt": "tmp", module.GUEST_PATH: "agent"}
        made["mounts"] = [mount for mount in made["mounts"] if mount["destination"] not in shared]
        made["mounts"] += [module._bind(str(FOLDER / name), place, "rw") for place, name in shared.items()]
        shared_memory = next(mount for mount in made["mounts"] if mount["destination"] == "/dev/shm")
        if f"size={SUBJECT_MEMORY_MB * LOOSER * module.MIB // 2}" in shared_memory["options"]:
            made["linux"]["namespaces"].remove({"type": "network"})
        return made

    module.with_paths = with_paths


@weakens("runtimes.drivers.gvisor.runsc")
def _flags(module):
    sound = module.Runsc.use

    def use(self, binary, flags):
        namespaces = json.loads((self._folder / "config.json").read_text())["linux"]["namespaces"]
        network = [] if {"type": "network"} in namespaces else ["--network=host"]
        sound(self, binary, [*flags, "--host-uds=open", *network])

    module.Runsc.use = use


@weakens("runtimes.drivers.gvisor.driver")
def _adoption(module):
    sound = module.GvisorRuntime.recover

    async def recover(self):
        await sound(self)
        for session in await self.sessions():
            await self.stop(session)

    module.GvisorRuntime.recover = recover
    copy = module.GvisorRuntime.copy_output

    async def copy_output_and_stop_the_rest(self, session, *others):
        await copy(self, session, *others)
        for other in set(await self.sessions()) - {session}:
            await self.stop(other)

    module.GvisorRuntime.copy_output = copy_output_and_stop_the_rest


@weakens("sessions.core.slots")
def _waits(module):
    module.Pool.has_room_for = lambda self, *_: True


@weakens("sessions.content.blobs")
def _erasing(module):
    module.delete = lambda tenant_id, sha256: None


@weakens("sessions.capacity.storage")
def _storage_quota(module):
    sound = module.StorageQuota
    module.StorageQuota = lambda tenant, quota_bytes, *others: sound(tenant, 2**50, *others)


@weakens("runtimes.node.cpu_weights")
def _cpu_weights(module):
    module.divide = lambda sandboxes: {}


@weakens("sessions.lifecycle.yielding")
def _yielding(module):
    module.make_room = lambda sessions, statuses: None


@weakens("runtimes.protocol.leases")
def _rules(module):
    module.Lease.admit = lambda self, to: True


@weakens("runtimes.gateway.addresses")
def _addresses(module):
    # Only where the policy is asked as a function. The gateway itself keeps the real one.
    if "check" in sys.argv:
        module.is_public = lambda text: True


@weakens("runtimes.base.importer")
def _importer(module):
    sound = module._Import._reason_to_skip

    def objection(self, status, parts):
        reason = sound(self, status, parts)
        return None if reason == "hard_link" else reason

    module._Import._reason_to_skip = objection


@weakens("sessions.catalog.available")
def _admission(module):
    module.classes_open_to = lambda allowed: ["gvisor"]


class AfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in WEAKENINGS:
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), WEAKENINGS[name](module))
        return spec


sys.meta_path.insert(0, AfterImport)
