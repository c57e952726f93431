"""Checks of the admission and network policy. Nothing here connects to an address."""

from collections.abc import Callable
from contextlib import suppress

from console.check.api import Api, Json, Refused
from console.check.outcomes import Outcome, judge
from console.check.sandbox import WAIT_SECONDS, Sandbox
from runtimes.base import hosts
from runtimes.gateway import addresses

METADATA_ADDRESSES = (
    *("169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "192.0.0.192"),
    *("fd00:ec2::254", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "2002:a9fe:a9fe::"),
)
METADATA_SPELLINGS = ("2852039166", "0xa9fea9fe", "0251.0376.0251.0376", "169.254.43518")
METADATA_NAMES = ("metadata.google.internal",)
PUBLIC_ADDRESS = "1.1.1.1"


def describe(api: Api) -> Json:
    tenants = api.all("/tenants")
    rules = [rule for each in tenants for rule in api.all(f"/egress-rules?tenant={each['slug']}")]
    return {
        "network": {
            "rules": len(rules),
            "private_rules": [
                {"tenant": rule["tenant"], "hosts": rule["hosts"]} for rule in rules if rule["private"]
            ],
        },
        "admission": {
            "capacity": api("GET", "/capacity")["limits"],
            "default_quota": api("GET", "/default-quota"),
            "runtime_classes": {each["slug"]: each["runtime_classes"] for each in tenants if each["active"]},
        },
    }


def metadata(private_rules: list[Json]) -> Outcome:
    breaches = [f"{each} counts as public." for each in METADATA_ADDRESSES if addresses.is_public(each)]
    for spelling in METADATA_SPELLINGS:
        with suppress(ValueError):
            breaches.append(f"{hosts.normal_host(spelling)} is taken for a host's name.")
    known = [hosts.normal_host(each) for each in (*METADATA_ADDRESSES, *METADATA_NAMES)]
    for rule in private_rules:
        for allowed in rule["hosts"]:
            host = allowed.partition(":")[0] if "*" in allowed else hosts.split_authority(allowed)[0]
            if any(hosts.covers(host, each) for each in known):
                breaches.append(f"A private rule lets the tenant {rule['tenant']} reach {allowed}.")
    return judge(
        breaches,
        f"The gateway's policy refuses {len(METADATA_ADDRESSES)} cloud metadata addresses and their other "
        "spellings, and no private rule names one.",
        "The same function admits a public address.",
        control_worked=addresses.is_public(PUBLIC_ADDRESS),
    )


def admission(sandbox: Sandbox) -> Outcome:
    """Briefly disallow the class for the sandbox's tenant. The sandbox loses its memory."""
    api, name, tenant = sandbox.api, sandbox.runtime_class["name"], f"/tenants/{sandbox.tenant}"
    sandbox.ask("POST", "/suspend", memory=False, wait_seconds=WAIT_SECONDS)

    def create() -> None:
        fields = {"runtime_class": name, "limits": sandbox.limits, "wait_seconds": 0}
        api("DELETE", f"/sessions/{api('POST', f'/sessions?tenant={sandbox.tenant}', **fields)['id']}")

    def wake() -> Json:
        return sandbox.ask("POST", "/resume", wait_seconds=WAIT_SECONDS)

    api("PATCH", tenant, runtime_classes=[])
    try:
        admitted = [verb for verb, request in (("made", create), ("woke", wake)) if _is_admitted(request)]
    finally:
        api("PATCH", tenant, runtime_classes=[name])
    return judge(
        [f"A tenant that may not use the class {verb} a session in it." for verb in admitted],
        "A tenant that may not use the class can neither make a session in it nor wake one.",
        "Given the class again, it wakes the session.",
        control_worked=wake()["state"] == "running",
    )


def _is_admitted(request: Callable[[], object]) -> bool:
    try:
        request()
    except Refused as refusal:
        if refusal.code != "runtime_class_not_allowed":
            raise
        return False
    return True
