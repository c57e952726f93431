"""Enforces the egress side of NetworkPolicies, with nftables inside each machine's network namespace."""

import threading
from contextlib import contextmanager, suppress

import httpx

# A Pod that the API server has not yet given an address for is stopped too.
_RULES = """
table inet policies
delete table inet policies
table inet policies {{
  chain pods {{ ct state established accept; {allowed} drop; }}
  chain forward {{ type filter hook forward priority 0; iifname "cni0" jump pods; }}
  chain input {{ type filter hook input priority 0; iifname "cni0" jump pods; }}
}}
"""


def _allowed(pods, policies):
    for pod in pods:
        labels, address = pod["metadata"].get("labels", {}), pod["status"].get("podIP")
        if not address or pod["status"]["phase"] in ("Succeeded", "Failed"):
            continue
        specs = [
            policy["spec"]
            for policy in policies
            if policy["metadata"]["namespace"] == pod["metadata"]["namespace"]
            and "Egress" in policy["spec"]["policyTypes"]
            and policy["spec"]["podSelector"].get("matchLabels", {}).items() <= labels.items()
        ]
        if not specs:
            yield f"ip saddr {address} accept;"
        for port in (
            port for spec in specs for rule in spec.get("egress", ()) for port in rule.get("ports", ())
        ):
            yield f"ip saddr {address} tcp dport {port['port']} accept;"


class Enforcer:
    def __init__(self, cluster):
        self._cluster, self._lock, self._stopping = cluster, threading.Lock(), threading.Event()
        self._applied, self._lapsed = {}, set()
        self._thread = threading.Thread(target=self._keep_up)

    def __enter__(self):
        self._apply()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def _keep_up(self):
        while not self._stopping.wait(0.4):
            with suppress(httpx.HTTPError):
                self._apply()

    def _apply(self):
        cluster = self._cluster
        policies = cluster.items("/apis/networking.k8s.io/v1/networkpolicies")
        allowed = " ".join(_allowed(cluster.items("/api/v1/pods"), policies))
        with self._lock:
            for machine in cluster.machines:
                rules = _RULES.format(
                    allowed="meta l4proto tcp accept;" if machine in self._lapsed else allowed
                )
                if self._applied.get(machine) != rules:
                    machine.network.run("nft", "--file", "-", given=rules)
                    self._applied[machine] = rules

    @contextmanager
    def lapsed(self, *machines):
        """As under a network plugin that accepts policies and ignores them."""
        self._lapsed = set(machines)
        self._apply()
        try:
            yield
        finally:
            self._lapsed = set()
            self._apply()
