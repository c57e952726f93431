"""Making a credential from a preset, with the rules that it needs."""

from functools import partial
from typing import Any

from runtimes.base.hosts import covers
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.core.idempotency import Once
from sessions.egress import credential_fields, credentials, egress_rules, presets
from sessions.models import Credential, Tenant


def create_from_preset(
    tenant: Tenant,
    preset: str,
    *,
    actor: Actor,
    once: Once | None = None,
    add_rules: bool = True,
    kind: str | None = None,
    **given: Any,
) -> Credential:
    """What is given replaces the preset's own. Only for a manager are rules added."""
    chosen = presets.preset_named(preset)
    if kind not in (None, chosen.kind):
        raise Invalid("kind", f"The preset {preset} is of kind {chosen.kind}.")
    given = {name: value for name, value in given.items() if value is not None}
    return credentials.create_credential(
        tenant,
        actor=actor,
        once=once,
        kind=chosen.kind,
        preset=chosen.name,
        along=partial(_add_rules, actor=actor) if add_rules and access.manages(actor, tenant) else None,
        **{"name": chosen.name} | chosen.defaults | chosen.derive(given) | given,
    )


def _add_rules(credential: Credential, *, actor: Actor) -> None:
    """A host that has a rule gets no other, which would undo that rule's limits."""
    tenant, rules = credential.tenant, egress_rules.in_force(credential.tenant)
    for host in credentials.unallowed_hosts(credential, rules):
        to, _ = credential_fields.place_of(host)
        # Likewise for a wildcard, and the hosts below it.
        if not any(rule.limited and covers(to.host, rule.host) for rule in rules):
            for methods, paths in _limits_for(credential, to.host):
                egress_rules.add_rule(
                    tenant, actor=actor, host=to.host, port=to.port, methods=methods, paths=paths
                )


def _limits_for(credential: Credential, host: str) -> list[tuple[list[str], list[str]]]:
    """A rule holds with or without the credential, so a wide one lets files go to a stranger's account."""
    if credential.methods or credential.paths or host not in presets.SHARED_HOSTS:
        return [(credential.methods, credential.paths)]
    fetching = [(["POST"], presets.GIT_FETCH_PATHS[host])] if host in presets.GIT_FETCH_PATHS else []
    return [(["GET", "HEAD"], []), *fetching]
