"""What a tenant may use. A tenant stores only what differs from the default quota."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django.db import transaction

from sessions.core import access, audit, hooks, locks
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.models import Installation, Tenant

Changes = Mapping[str, float | None]


@dataclass(frozen=True)
class Quota:
    max_running: int = 50
    max_queued: int = 1000
    max_sessions: int = 10_000
    cpus: float = 64
    memory_mb: int = 128 * 1024
    gpus: int = 0
    storage_mb: int = 500 * 1024
    weight: float = 1


RANGES = {
    "max_running": (0, 100_000),
    "max_queued": (0, 10_000),
    "max_sessions": (0, 10_000_000),
    "cpus": (0, 1_000_000),
    "memory_mb": (0, 10**10),
    "gpus": (0, 100_000),
    "storage_mb": (0, 10**12),
    "weight": (0.01, 1000),
}
_FRACTIONAL = ("cpus", "weight")


def merged(
    overrides: dict[str, Any],
    changes: Changes,
    prefix: str,
    ranges: Mapping[str, tuple[float, float]] = RANGES,
) -> dict[str, Any]:
    """`overrides` with the changes checked and applied. None puts a field back to its default."""
    for name, value in changes.items():
        if name not in ranges:
            raise Invalid(prefix + name, f"There is no such field. Choose from: {', '.join(ranges)}.")
        least, most = ranges[name]
        if value is not None and not (
            least <= value <= most and (name in _FRACTIONAL or value == int(value))
        ):
            kind = "a number" if name in _FRACTIONAL else "a whole number"
            raise Invalid(prefix + name, f"It must be {kind} from {least} to {most}, not {value}.")
    return {
        name: value if name in _FRACTIONAL else int(value)
        for name, value in (overrides | dict(changes)).items()
        if value is not None
    }


def default_quota(installation: Installation | None = None) -> Quota:
    return Quota(**(installation or Installation.current()).default_quota)


def quota_of(tenant: Tenant, installation: Installation | None = None) -> Quota:
    """Pass the installation to save a query for each tenant of a list."""
    return Quota(**(installation or Installation.current()).default_quota | tenant.quota)


@transaction.atomic
def change_default_quota(changes: Changes, *, actor: Actor) -> Quota:
    """It applies at once to every field that a tenant has not been given a value of its own for."""
    access.require_operator(actor)
    locks.hold(locks.ADMISSION)
    installation = Installation.current()
    if (changed := merged(installation.default_quota, changes, "")) != installation.default_quota:
        installation.default_quota = changed
        installation.save(update_fields=["default_quota"])
        audit.record("default_quota_changed", None, actor=actor, **dict[str, Any](changes))
        hooks.announce_room()
    return default_quota(installation)
