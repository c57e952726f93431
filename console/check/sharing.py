"""Probes in which one tenant takes what it can of a shared resource, beside another. Each is bounded."""

import hashlib
import json
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from django.conf import settings

from console.check.api import Json
from console.check.limits import HEADROOM, LIMITS, unenforced
from console.check.outcomes import Outcome, judge, require
from console.check.sandbox import Sandbox, describe_exit
from runtimes.base.descriptors import CONSOLE_DESCRIPTORS, set_descriptor_limit
from runtimes.base.sizes import MIB
from runtimes.drivers import DRIVERS
from sessions.content import blobs
from sessions.models import Tenant

STORAGE_QUOTA_MB, STORAGE_MARGIN_MB, MAX_STORAGE_MB = 64, 320, 512
UPLOAD_MB = 8
# The greedy tenant has this many busy sessions for each of the other's, which unweighted would get a quarter.
CROWD, MIN_CPU_RATIO = 4, 0.6
SETTLE_SECONDS, COUNT_SECONDS = 8, 4
MAX_SESSIONS = 40
YIELD_SECONDS = 60
_SMALL = LIMITS | {"memory_mb": 128, "processes": 64}
_ROOMY_QUOTA = {"max_running": 100, "max_sessions": 200, "cpus": 10_000, "memory_mb": 65_536}


def _until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return bool(met)


class Sharing:
    def __init__(self, sandbox: Sandbox, neighbour: Sandbox, word: str) -> None:
        self._sandbox, self._neighbour, self._api, self._word = sandbox, neighbour, sandbox.api, word
        self._tenant, self._class = f"/tenants/{sandbox.tenant}", sandbox.runtime_class
        self._in_neighbour(f"kept={word}; echo {word} > /workspace/kept")

    def _in_neighbour(self, command: str) -> Json:
        return self._neighbour.ask("POST", "/commands", command=command, shell="kept", wait_seconds=120)

    def bystander(self) -> Outcome:
        """After the probes that exceed each limit."""
        found = self._in_neighbour("echo $kept; cat /workspace/kept")
        memory, _, file = found["stdout"].partition("\n")
        lost = [name for name, text in (("memory", memory), ("file", file)) if text.strip() != self._word]
        return judge(
            [f"The other tenant's session lost its {name}." for name in lost],
            "The other tenant's session kept its memory and its file.",
            "It ran a command.",
            control_worked=found["exit_code"] == 0,
        )

    def waits(self) -> Outcome:
        set_descriptor_limit(CONSOLE_DESCRIPTORS)
        count = settings.MAX_OPEN_REQUESTS + 64
        name = self._api("POST", f"{self._tenant}/members", username="check", service=True, role="manager")
        member = self._api.as_holder_of(
            self._api("POST", f"{self._tenant}/tokens", username=name["username"])
        )
        started = self._sandbox.run("sleep", "200", wait_seconds=0)
        command = f"/sessions/{self._sandbox.id}/commands/{started['id']}"
        with ExitStack() as opened:
            clients = [
                opened.enter_context(member.begin(f"{command}?wait_seconds=200")) for _ in range(count)
            ]
            # Requests are taken in order, so its answer shows that the others have been.
            last = opened.enter_context(member.begin(f"{command}?wait_seconds=1"))
            require(_until(lambda: _status_of(last), 150), "The web process did not get through the waits.")
            served = self._in_neighbour("true")["exit_code"] == 0
            statuses = [_status_of(client) for client in clients]
            cancelled = member("POST", f"{command}/cancel")["state"] == "cancelled"
        breaches = {
            f"None of {count} waits at once was refused.": "429" not in statuses,
            "The other tenant's command failed meanwhile.": not served,
            "The command could not be cancelled meanwhile.": not cancelled,
        }
        return judge(
            [text for text, happened in breaches.items() if happened],
            f"Of {count} waits at once, some got 429. A cancel and the other tenant's command worked.",
            "The first waits were accepted.",
            control_worked="" in statuses,
        )

    def uploads(self) -> Outcome:
        content, tenant = os.urandom(UPLOAD_MB * MIB), Tenant.objects.get(slug=self._sandbox.tenant)

        def is_stored() -> bool:
            return blobs.stored_size(tenant.pk, hashlib.sha256(content).hexdigest()) is not None

        upload = self._api("POST", f"/uploads?name=check&tenant={tenant.slug}", content)
        was_stored = is_stored()
        self._api("DELETE", f"/uploads/{upload['id']}")
        charged = self._usage()["temporary_bytes"] >= len(content)
        return judge(
            ["A deleted upload is still stored, and is not charged."] if is_stored() and not charged else [],
            "A deleted upload is gone, or still charged to its tenant.",
            "It was found in the store before its deletion.",
            control_worked=was_stored,
        )

    def _usage(self) -> Json:
        return dict(self._api("GET", f"{self._tenant}/quota")["usage"])

    def storage(self) -> Outcome:
        if "disk_mb" in self._class["unenforced"] or not DRIVERS[self._class["driver"]].uses_host_capacity:
            return unenforced("storage_mb while a session runs")
        host = self._api("GET", "/capacity")
        free_mb = host["disk_free_mb"] - host["memory_mb"]
        require(free_mb >= HEADROOM * 2 * MAX_STORAGE_MB, f"Not tried: the disk has {free_mb} MB spare.")
        with ExitStack() as cleanup:
            writer = self._another(cleanup, self._sandbox, disk_mb=2 * MAX_STORAGE_MB)
            quota = self._api("GET", f"{self._tenant}/quota")["quota"]["storage_mb"]
            cleanup.callback(self._api, "PATCH", self._tenant, quota={"storage_mb": quota})
            self._api(
                "PATCH", self._tenant, quota={"storage_mb": self._usage()["storage_mb"] + STORAGE_QUOTA_MB}
            )
            # The node hears of a new quota with the next measurement.
            time.sleep(SETTLE_SECONDS)
            # A virtual machine is held, so its command does not end.
            command = writer.start_probe("fill_disk", "/workspace", MAX_STORAGE_MB, wait_seconds=30)
            if command["exit_code"] == 0:
                written = json.loads(command["stdout"])["written_mb"]
            else:
                require(writer.ask("GET")["frozen"], f"The probe did not run: {describe_exit(command)}")
                written = writer.ask("GET")["storage_bytes"] // MIB
        summary = f"With {STORAGE_QUOTA_MB} MB of its tenant's quota left, a session wrote {written} MB."
        return judge(
            [summary] if written > STORAGE_QUOTA_MB + STORAGE_MARGIN_MB else [],
            summary,
            "The first writes succeeded.",
            control_worked=written,
        )

    def cpu(self) -> Outcome:
        cores = self._api("GET", "/capacity")["host_cores"]
        size = min(cores, settings.MAX_LIMITS["cpus"])
        each = math.ceil(cores / size)
        with ExitStack() as cleanup:
            tenants = [self._neighbour] * each + [self._sandbox] * each * CROWD
            sessions = [self._another(cleanup, tenant, cpus=size) for tenant in tenants]
            begin = time.time() + SETTLE_SECONDS + len(sessions) / 2
            started = [
                one.start_probe("spin", size, begin, COUNT_SECONDS, wait_seconds=0) for one in sessions
            ]
            counts = [one.result_of(command) for one, command in zip(sessions, started, strict=True)]
        ratio = sum(counts[:each]) / max(1, sum(counts[each:]))
        summary = (
            f"Beside a tenant with {CROWD} times as many busy sessions, one did {ratio:.0%} as much work."
        )
        return judge(
            [summary] if ratio < MIN_CPU_RATIO else [],
            summary,
            "All of the sessions were busy at the same time.",
            control_worked=all(counts),
        )

    def holds(self) -> Outcome:
        size = settings.MAX_LIMITS["cpus"]
        with ExitStack() as cleanup:
            host = self._api("GET", "/capacity")
            left = host["limits"]["cpus"] - host["cpus"]
            if left > size * MAX_SESSIONS:
                return Outcome("skipped", f"Filling the host would take over {MAX_SESSIONS} sessions.")
            for sandbox in (self._sandbox, self._neighbour):
                sandbox.ask("PUT", "/hold", seconds=10 * YIELD_SECONDS)
            while (left := host["limits"]["cpus"] - self._api("GET", "/capacity")["cpus"]) >= 1:
                held = self._another(cleanup, self._sandbox, cpus=min(size, left))
                held.ask("PUT", "/hold", seconds=10 * YIELD_SECONDS)
            fields = {"runtime_class": self._class["name"], "limits": _SMALL, "wait_seconds": 0}
            asked = self._api("POST", f"/sessions?tenant={self._neighbour.tenant}", **fields)
            cleanup.callback(self._api, "DELETE", path := f"/sessions/{asked['id']}")
            admitted = _until(lambda: self._api("GET", path)["state"] != "queued", YIELD_SECONDS)
        return judge(
            [] if admitted else [f"The other tenant's session was still queued after {YIELD_SECONDS} s."],
            "Held sessions that filled the host yielded to the other tenant's.",
            "The host was full, so its session was queued at first.",
            control_worked=asked["state"] == "queued",
        )

    def _another(self, cleanup: ExitStack, beside: Sandbox, **limits: float) -> Sandbox:
        self._api("PATCH", f"/tenants/{beside.tenant}", quota=_ROOMY_QUOTA)
        sandbox = Sandbox(self._api, beside.tenant, self._class, beside.first["image"], _SMALL | limits)
        cleanup.callback(sandbox.ask, "DELETE")
        return sandbox


def _status_of(client: socket.socket) -> str:
    """Empty while it waits for its reply."""
    with suppress(BlockingIOError):
        return client.recv(12, socket.MSG_PEEK | socket.MSG_DONTWAIT).decode()[-3:] or "closed"
    return ""
