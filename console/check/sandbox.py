"""One throwaway session, and running the probes of `guest_probes.py` in it."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from console.check.api import Api, Json
from console.check.outcomes import require
from runtimes.protocol.specs import host_memory_mb

# Generous, since an emulated machine is slow. Nothing is judged by its time.
WAIT_SECONDS = 280
# If the check is killed outright, its sessions delete themselves.
LIFETIME = timedelta(hours=2)
_GUEST_SOURCE = Path(__file__).with_name("guest_probes.py").read_text()


class Sandbox:
    def __init__(self, api: Api, tenant: str, runtime_class: Json, image: str, limits: Json) -> None:
        self.api, self.tenant, self.runtime_class, self.limits = api, tenant, runtime_class, limits
        self.host_memory_mb = host_memory_mb(limits["memory_mb"], runtime_class["overhead_mb"])
        self._require_capacity()
        created = api(
            "POST",
            f"/sessions?tenant={tenant}",
            name="stockade check",
            runtime_class=runtime_class["name"],
            image=image,
            limits=limits,
            idle_seconds=int(LIFETIME.total_seconds()),
            expires_at=(datetime.now(UTC) + LIFETIME).isoformat(),
            wait_seconds=0,
        )
        self.id = created["id"]
        require(created["state"] != "queued", f"The session was queued. {created['reason_detail']}")
        self.first = self.ask("GET", f"?wait_seconds={WAIT_SECONDS}")
        state, cause = self.first["state"], self.first["reason_detail"]
        require(state == "running", f"The session is {state}, and not running. {cause}")

    def _require_capacity(self) -> None:
        """Queueing would delay a real session, or preempt an idle one."""
        host = self.api("GET", "/capacity")
        needs = {"max_running": 1, "cpus": self.limits["cpus"], "memory_mb": self.host_memory_mb}
        used = host | {"max_running": host["running"]}
        fits = all(used[name] + need <= host["limits"][name] for name, need in needs.items())
        require(fits, "The host is at capacity. Run the check when it is less busy.")

    @property
    def most_privileged_user(self) -> str:
        return "root" if self.runtime_class["allows_root"] else "user"

    def ask(self, method: str, path: str = "", /, **body: Any) -> Json:
        return self.api(method, f"/sessions/{self.id}{path}", **body)

    def run(self, *argv: str, **fields: Any) -> Json:
        times = {"timeout_seconds": WAIT_SECONDS - 20, "wait_seconds": WAIT_SECONDS}
        return self.ask("POST", "/commands", argv=argv, **times | fields)

    def start_probe(self, name: str, *arguments: Any, **fields: Any) -> Json:
        return self.run("python3", "-IS", "-", name, json.dumps(arguments), stdin=_GUEST_SOURCE, **fields)

    def probe(self, name: str, *arguments: Any, **fields: Any) -> Any:
        return self.result_of(self.start_probe(name, *arguments, **fields))

    def result_of(self, command: Json) -> Any:
        if command["state"] == "running":
            command = self.ask("GET", f"/commands/{command['id']}?wait_seconds={WAIT_SECONDS}")
        require(command["exit_code"] == 0, f"The probe did not run: {describe_exit(command)}")
        return json.loads(command["stdout"])


def describe_exit(command: Json) -> str:
    last_line = (command["stderr"].strip() or command["stdout"].strip()).rpartition("\n")[2][:300]
    status = command["state"] if command["exit_code"] is None else f"exit status {command['exit_code']}"
    return ", ".join(filter(None, (status, command["reason"], last_line)))
