"""The preset `packages`: this machine's mirrors as a rule, with the secrets in their URLs sealed."""

from dataclasses import dataclass
from functools import partial

from runtimes.base.hosts import Destination
from runtimes.base.mirror_urls import Mirror
from runtimes.gateway import mirrors, upstream
from runtimes.protocol.leases import Rule
from sessions.core import vault
from sessions.models import EgressRule

DOWNLOAD_METHODS = ["GET", "HEAD"]
# Below the registry's URL. npm sends the first; older npm, pnpm and Yarn send the others.
AUDIT_PATHS = [f"/-/npm/v1/security/{end}" for end in ("advisories/bulk", "audits/quick", "audits")]


@dataclass(frozen=True)
class Offer:
    """What the preset would allow on this machine."""

    found: mirrors.Mirrors
    private: list[Destination]

    @property
    def hosts(self) -> list[str]:
        return [str(to) for to in self.found.destinations]

    @property
    def has_login(self) -> bool:
        return any(mirror.login for mirror in self.found.with_secrets)

    def secrets(self, *, with_logins: bool) -> dict[str, str]:
        chosen = (mirror if with_logins else mirror.without_login() for mirror in self.found.with_secrets)
        return {mirror.name: mirror.url for mirror in chosen if mirror.secrets}


def offer() -> Offer:
    """Runs pip, npm and apt and resolves names, so it takes a second or two."""
    found = mirrors.discover()
    private = [to for to in found.destinations if not upstream.all_public(upstream.addresses_of(to.host))]
    return Offer(found, private)


def download_only(rule: EgressRule) -> list[Rule]:
    """Downloads have no `paths`, since npm puts `%2f` in a scoped name and apt `/./` in a flat repository."""
    allow = partial(Rule, private=rule.private, id=rule.id, preset=rule.preset)
    rules = [allow(host, port, methods=DOWNLOAD_METHODS) for host, port in rule.destinations]
    if url := rule.env.get("NPM_CONFIG_REGISTRY"):
        registry = Mirror("npm", url)
        paths = [registry.parts.path.rstrip("/") + path for path in AUDIT_PATHS]
        rules.append(allow(*registry.destination, methods=["POST"], paths=paths))
    return rules


def secrets_of(rule: EgressRule) -> dict[str, str]:
    """Each mirror's URL by its name. Without the key there are none, and the gateway asks for a new rule."""
    try:
        return vault.unseal(rule) if rule.sealed else {}
    except vault.Unreadable:
        return {}


def mirrors_of(rules: list[EgressRule]) -> list[Mirror]:
    """A later rule replaces an earlier one's mirror, as it does its variables."""
    urls = {name: url for rule in rules for name, url in secrets_of(rule).items()}
    return [Mirror(name, url) for name, url in urls.items()]
