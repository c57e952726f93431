"""Whether sessions may start under a RuntimeClass: it exists, and its Pods are shown to have no network.

Kubernetes accepts a NetworkPolicy whether or not anything enforces it. So a canary Pod must fail to reach the
node's own listener, and a control Pod must succeed, or a wrong address would pass for a working policy.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from runtimes.base.errors import RuntimeFailure, Unschedulable, Unsupported
from runtimes.drivers.kubernetes import statuses
from runtimes.drivers.kubernetes.api import Api, Json, Unreachable
from runtimes.drivers.kubernetes.manifests import CHANNEL_MB, ROLE, Manifests
from runtimes.drivers.kubernetes.pods import Pods
from runtimes.guest.pod_jobs import BLOCKED, REACHED
from runtimes.protocol.specs import Capabilities

RECHECK_SECONDS, CANARY_SECONDS = 10, 600
# How long a canary waits to be scheduled: briefly while starts wait on it, otherwise for an autoscaler.
SHORT_WAIT_SECONDS, LONG_WAIT_SECONDS = 5, 30
NOT_ENFORCED = "Its cluster does not enforce the deny-all NetworkPolicy: a Pod reached the node's listener."
_CONTROL = {"matchLabels": {ROLE: "control"}}

log = logging.getLogger(__name__)


def require_deny_all(policies: list[Json]) -> None:
    """Policies add up, and no probe would find every hole that another opens."""
    denies_all = False
    for policy in policies:
        spec = policy["spec"]
        if not (spec.get("ingress") or spec.get("egress")):
            both = {"Ingress", "Egress"} <= set(spec.get("policyTypes", ()))
            denies_all |= both and not any(spec.get("podSelector", {}).values())
        elif spec.get("podSelector") != _CONTROL:
            name = policy["metadata"]["name"]
            raise Unsupported(
                f"The NetworkPolicy {name} may let traffic reach or leave sandboxes. Remove it."
            )
    if not denies_all:
        raise Unsupported("Its namespace has no deny-all NetworkPolicy. Apply deploy/kubernetes/sandboxes.")


async def check_policies(api: Api) -> None:
    require_deny_all(
        await api.items(f"/apis/networking.k8s.io/v1/namespaces/{api.namespace}/networkpolicies")
    )


async def capabilities_of(api: Api, runtime_class: str) -> Capabilities:
    found = await api.get(f"/apis/node.k8s.io/v1/runtimeclasses/{runtime_class}")
    if found is None:
        raise Unsupported(f"The cluster has no RuntimeClass named {runtime_class}.")
    handler, overhead_mb = found["handler"], 32
    if handler in ("runsc", "gvisor"):
        boundary, overhead_mb = "gVisor's own kernel, in a Pod", 192
    elif handler.startswith("kata"):
        boundary = "a virtual machine, in a Pod"
    else:
        boundary = f"a Pod under {handler}, which is taken to share its machine's kernel"
    return Capabilities(
        keeps_memory=False,
        # A Pod cannot ask for a limit on processes, and a claim's size binds only some kinds of storage.
        enforces=frozenset({"cpus", "memory_mb", "output_mb"}),
        overhead_mb=overhead_mb + CHANNEL_MB,
        allows_root=False,
        boundary=boundary,
    )


@dataclass
class _Status:
    verdict: Capabilities | str = "Its network is being checked, which takes a few seconds."
    checking: asyncio.Task[None] | None = None
    checked_at: float = -math.inf
    canary_passed_at: float = -math.inf
    # Why the first canary has no machine. Sessions may queue meanwhile, and none may start.
    unplaced: str = ""


class Preflight:
    def __init__(self, api: Api, pods: Pods, manifests: Callable[[str], Awaitable[Manifests]]) -> None:
        self._api, self._pods, self._manifests = api, pods, manifests
        self._statuses: dict[str, _Status] = {}

    def check_if_due(self, runtime_class: str) -> _Status:
        status = self._statuses.setdefault(runtime_class, _Status())
        if not status.checking and time.monotonic() - status.checked_at > RECHECK_SECONDS:
            status.checking = asyncio.create_task(self._check(runtime_class, status))
        return status

    def last_known(self, runtime_class: str) -> Capabilities:
        """The cached result, so that an unreachable cluster does not hold up the node's other drivers."""
        if isinstance(verdict := self.check_if_due(runtime_class).verdict, str):
            raise Unsupported(verdict)
        return verdict

    def why_canary_waits(self, runtime_class: str) -> str:
        return self.check_if_due(runtime_class).unplaced

    async def require(self, runtime_class: str) -> None:
        """Raises unless a session may start now."""
        status = self.check_if_due(runtime_class)
        if isinstance(status.verdict, str) and status.checking:
            await asyncio.shield(status.checking)
        self.last_known(runtime_class)
        if status.unplaced:
            raise Unschedulable(status.unplaced)
        await check_policies(self._api)

    async def _check(self, runtime_class: str, status: _Status) -> None:
        try:
            can = await capabilities_of(self._api, runtime_class)
            await check_policies(self._api)
            unplaced = ""
            try:
                if time.monotonic() - status.canary_passed_at > CANARY_SECONDS:
                    await self._run_canary(runtime_class, status)
            except Unschedulable as why:
                # Once one has passed, a full cluster holds nothing back: each Pod is probed too.
                if status.canary_passed_at == -math.inf:
                    unplaced = f"The network's canary Pod must run first. {why}"
            status.verdict, status.unplaced = can, unplaced
        except RuntimeFailure as failure:
            if status.verdict != str(failure):
                log.warning("No session can start under the RuntimeClass %s. %s", runtime_class, failure)
            status.verdict = str(failure)
            # An outage must not fail the queued sessions.
            if not isinstance(failure, Unreachable):
                status.canary_passed_at, status.unplaced = -math.inf, ""
        finally:
            status.checking, status.checked_at = None, time.monotonic()

    async def _run_canary(self, runtime_class: str, status: _Status) -> None:
        manifests = await self._manifests(runtime_class)
        probes = (manifests.probe_pod("canary", BLOCKED), manifests.probe_pod("control", REACHED))
        seconds = SHORT_WAIT_SECONDS if isinstance(status.verdict, str) else LONG_WAIT_SECONDS
        async with self._pods.temporary(probes[0]) as first, self._pods.temporary(probes[1]) as second:
            canary, control = [await self._exit_status(name, seconds) for name in (first, second)]
        if canary == REACHED:
            raise Unsupported(NOT_ENFORCED)
        if (canary, control) != (BLOCKED, REACHED):
            raise Unsupported(
                "The network check proves nothing: its control Pod did not reach the node's listener. "
                "Check STOCKADE_KUBERNETES_CANARY, and the NetworkPolicy that lets that Pod out."
            )
        status.canary_passed_at = time.monotonic()

    async def _exit_status(self, name: str, scheduling_seconds: float) -> int:
        pod = await self._pods.wait(
            name, lambda pod: statuses.states(pod, "terminated"), scheduling_seconds=scheduling_seconds
        )
        return int(statuses.states(pod, "terminated")[0]["exitCode"])
