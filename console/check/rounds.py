"""Checking one runtime class, round by round."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial

from console.check import compatibility, isolation, lifecycle_probes, limits, policy, sharing
from console.check.api import Api, Json
from console.check.markers import Markers
from console.check.outcomes import Inconclusive, Outcome, attempt, require
from console.check.sandbox import Sandbox
from console.check.tenants import Tenants
from runtimes.base.layout import Layout
from runtimes.drivers import DRIVERS
from sessions.catalog.available import DEFAULT_IMAGE

_NEIGHBOUR_LIMITS = limits.LIMITS | {"memory_mb": 128}
_LIFECYCLE_PROBES = {
    "cancel": lifecycle_probes.cancel,
    "resume": lifecycle_probes.resume,
    "restart": lifecycle_probes.restart,
}
_AWAKE = "state=starting&state=running&state=suspending&state=resuming"


@dataclass(frozen=True)
class Plan:
    image: str
    skip: list[str]
    # Restart the node, and fill the host, even while other sessions are awake.
    interrupt: bool


class ClassCheck:
    def __init__(
        self,
        api: Api,
        layout: Layout,
        tenants: Tenants,
        runtime_class: Json,
        plan: Plan,
        say: Callable[[str], None],
    ) -> None:
        self._api, self._layout, self._tenants, self._plan, self._say = api, layout, tenants, plan, say
        self._class, self._name = runtime_class, runtime_class["name"]
        unknown = dict.fromkeys(("runtime_build", "image", "guest_kernel", "mounts", "compatibility"))
        self._found: Json = runtime_class | unknown | {"checks": []}

    def run(self) -> Json:
        self._run_part("boundary", self._boundary)
        if "compatibility" not in self._plan.skip and not self._class["unavailable"]:
            self._run_part("compatibility", self._compatibility)
        return self._found

    def _run_part(self, name: str, work: Callable[[], None]) -> None:
        for step, action in (("session", work), ("clean_up", self._tenants.remove_all)):
            try:
                action()
            except Inconclusive as cause:
                self._record(name, step, Outcome("error", str(cause)))

    def _record(self, round_name: str, probe: str, outcome: Outcome) -> None:
        self._found["checks"].append({"round": round_name, "probe": probe, **asdict(outcome)})

    def _run_probes(self, round_name: str, *probes: Callable[[], Outcome]) -> None:
        for probe in probes:
            self._record(round_name, probe.__name__, attempt(probe))

    def _boundary(self) -> None:
        require(not self._class["unavailable"], f"The class cannot run. {self._class['unavailable']}")
        self._say(f"{self._name}: starting two sessions")
        with closing(Markers(self._layout.data)) as markers:
            markers.set_up()
            ours, theirs = (self._tenants.create([self._name]) for _ in range(2))
            isolation.add_rules(self._api, ours, markers)
            sandbox = Sandbox(self._api, ours, self._class, DEFAULT_IMAGE, limits.LIMITS)
            neighbour = Sandbox(self._api, theirs, self._class, DEFAULT_IMAGE, _NEIGHBOUR_LIMITS)
            self._record("fresh", "description", attempt(partial(self._describe, sandbox)))
            shared = sharing.Sharing(sandbox, neighbour, markers.word)
            self._round("fresh", sandbox, neighbour, markers)
            self._run_probes("fresh", shared.bystander)
            self._sharing(shared)
            for name, probe in _LIFECYCLE_PROBES.items():
                if cause := self._skip_reason(name) or self._why_not_restart(name, sandbox):
                    self._record(name, name, Outcome("skipped", f"This round was left out: {cause}"))
                    continue
                self._record(name, name, outcome := attempt(partial(probe, sandbox, markers.word)))
                # With the node gone, each later probe would wait for it in turn.
                require(outcome.status != "error", f"The rest was not tried, since the {name} did not work.")
                self._round(name, sandbox, neighbour, markers)
            self._record("last", "admission", attempt(partial(policy.admission, sandbox)))
            self._run_probes("last", limits.Limits(sandbox, markers).memory_without_agent)

    def _describe(self, sandbox: Sandbox) -> Outcome:
        builds = {build["digest"]: build["version"] for build in self._api.all("/runtime-builds")}
        digest, seen = sandbox.first["runtime_build"], sandbox.probe("describe")
        self._found |= {
            "runtime_build": {"digest": digest, "version": builds.get(digest, "")},
            "image": _image_of(sandbox),
            "guest_kernel": str(seen["kernel"]),
            "mounts": [
                {key: str(each[key]) for key in ("path", "type", "access")} for each in seen["mounts"]
            ],
        }
        return Outcome("pass", "The session started, and gave its kernel and its mounts.")

    def _round(self, name: str, sandbox: Sandbox, neighbour: Sandbox, markers: Markers) -> None:
        self._say(f"{self._name}: round {name}")
        isolation_probes, limit_probes = (
            isolation.Isolation(sandbox, neighbour, markers),
            limits.Limits(sandbox, markers),
        )
        self._run_probes(
            name,
            isolation_probes.other_tenant,
            isolation_probes.host_files,
            isolation_probes.host_sockets,
            isolation_probes.read_only,
        )
        self._run_probes(name, isolation_probes.listeners, isolation_probes.routes)
        # Memory is last, since it may end the sandbox that the round is about.
        self._run_probes(
            name,
            limit_probes.processes,
            limit_probes.disk,
            limit_probes.output,
            limit_probes.output_tree,
            limit_probes.memory,
        )

    def _sharing(self, probes: sharing.Sharing) -> None:
        if cause := self._skip_reason("sharing"):
            self._record("sharing", "sharing", Outcome("skipped", f"This round was left out: {cause}"))
            return
        self._say(f"{self._name}: round sharing")
        self._run_probes("sharing", probes.waits, probes.uploads, probes.storage)
        cause = self._others_awake("take their CPU")
        if not DRIVERS[self._class["driver"]].uses_host_capacity:
            cause = "the cluster divides its machines."
        for probe in (probes.cpu, probes.holds):
            outcome = Outcome("skipped", f"Not tried: {cause}") if cause else attempt(probe)
            self._record("sharing", probe.__name__, outcome)

    def _skip_reason(self, name: str) -> str | None:
        return f"--skip {name} was given." if name in self._plan.skip else None

    def _why_not_restart(self, name: str, sandbox: Sandbox) -> str | None:
        if name != "restart":
            return None
        if not lifecycle_probes.node_is_supervised(self._layout, sandbox.ask("GET")["node"]):
            return "neither `stockade up` nor systemd runs the node, so nothing would start it again."
        return self._others_awake("cut their connections")

    def _others_awake(self, harm: str) -> str | None:
        awake = sum(
            each["tenant"] not in self._tenants.slugs for each in self._api.all(f"/sessions?{_AWAKE}")
        )
        if awake and not self._plan.interrupt:
            return f"other sessions are awake ({awake}), and it would {harm}. See --interrupt."
        return None

    def _compatibility(self) -> None:
        self._say(f"{self._name}: compatibility")
        tenant = self._tenants.create([self._name])
        sandbox = Sandbox(self._api, tenant, self._class, self._plan.image, compatibility.LIMITS)
        self._found["compatibility"] = {"image": _image_of(sandbox), "trials": compatibility.try_all(sandbox)}


def _image_of(sandbox: Sandbox) -> Json:
    return {"name": sandbox.first["image"], "digest": sandbox.first["image_digest"]}
