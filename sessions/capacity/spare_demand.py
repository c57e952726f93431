"""Which spares are worth keeping, judged by the sessions that were created lately.

gVisor fixes the memory that it reports, its tmpfs sizes and its rlimits as it boots, and a mounted volume
cannot shrink. So a spare is booted with the limits that sessions ask for, and is not resized to them.
"""

from bisect import bisect_right
from collections import defaultdict
from datetime import datetime, timedelta
from typing import NamedTuple

from django.conf import settings
from django.db.models import Window
from django.db.models.functions import RowNumber
from django.utils import timezone
from msgspec import convert

from runtimes.drivers import DRIVERS
from runtimes.protocol.specs import Limits
from sessions.catalog import available
from sessions.models import Session, TenantImage

REMEMBERED = timedelta(minutes=5)
# Sessions that come closer together than this leave no time to replace a spare.
BURST = timedelta(seconds=3)
MAX_SESSIONS_PER_TENANT = 100

# A spare Pod could make its cluster add a machine.
_ON_THIS_HOST = [name for name, driver in DRIVERS.items() if driver.uses_host_capacity]


class Kind(NamedTuple):
    image: str
    runtime_class: str
    limits: Limits


def wanted() -> list[Kind]:
    """One for each spare, room or no room. The first `settings.SPARES` are of the default kind."""
    if not settings.SPARES:
        return []
    usual = Kind(available.DEFAULT_IMAGE, settings.RUNTIMES[0], _limits(available.default_limits()))
    recent, times = _recent(), defaultdict(list)
    for kind, created_at in recent:
        times[kind].append(created_at)
    # Limits that were asked for once may never be again.
    needed = {kind: _largest_burst(sorted(each)) for kind, each in times.items() if len(each) > 1}
    chosen = [usual] * settings.SPARES
    for kind, _ in recent:
        if len(chosen) < settings.MAX_SPARES and chosen.count(kind) < needed.get(kind, 0):
            chosen.append(kind)
    return chosen


def _limits(limits: dict[str, float]) -> Limits:
    return convert(limits, Limits, strict=False)


def _recent() -> list[tuple[Kind, datetime]]:
    """Each tenant's latest, then each one's last but one, and so on, so that none can take the whole pool."""
    sessions = (
        # Only copies have a seed, and they bring their own volume.
        Session.objects.filter(created_at__gt=timezone.now() - REMEMBERED, placeholder_seed=None)
        .filter(runtime__driver__in=_ON_THIS_HOST)
        # A spare runs its image's shell, and nothing of a tenant's may run before an admission.
        .exclude(image_digest__in=TenantImage.objects.values("digest"))
        .annotate(turn=Window(RowNumber(), partition_by="tenant", order_by="-created_at"))
        .filter(turn__lte=MAX_SESSIONS_PER_TENANT)
        .order_by("turn", "-created_at")
        .values_list("image", "runtime_class", "runtime__driver", "limits", "created_at")
    )
    found = []
    for image, runtime_class, driver, limits, created_at in sessions:
        # On less than a CPU it would boot slowly, and hold up every other tenant's spares.
        cpus, at_boot = max(1, limits["cpus"]), DRIVERS[driver].cpus_at_boot
        if at_boot(cpus) == at_boot(limits["cpus"]):
            found.append((Kind(image, runtime_class, _limits(limits | {"cpus": cpus})), created_at))
    return found


def _largest_burst(times: list[datetime]) -> int:
    return max(bisect_right(times, at + BURST) - index for index, at in enumerate(times))
