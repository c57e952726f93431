"""Shares web's one interpreter between tenants.

Hundreds of a tenant's requests can arrive, or stop waiting, at once. If all ran, each step of another
tenant's request would wait behind every one of them. So a request works in turns, between its waits.
"""

import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

TURNS_PER_TENANT = 4
# A tenant that takes more turns a second gets one at a time, while another tenant is active.
HEAVY_RATE = 10
ACTIVE_SECONDS = 10
# For how much of a lighter tenant's turn a heavy one stands back.
PRECEDENCE_SECONDS = 0.05


@dataclass
class _Tenant:
    # Only the first in line watches the clock, or every lapse would wake them all.
    line: threading.Lock = field(default_factory=threading.Lock)
    # Its turns, each of which counts less as it ages.
    recent: float = 0
    last_at: float = -math.inf

    def rate(self, now: float) -> float:
        return self.recent * math.exp(self.last_at - now)


@dataclass(frozen=True)
class _Turn:
    tenant: _Tenant
    began_at: float
    # Its holder may be blocked on something slow.
    lapses_at: float


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._tenants: defaultdict[int, _Tenant] = defaultdict(_Tenant)
        self._taken: dict[object, _Turn] = {}

    def take(self, holder: object, tenant_id: int, seconds: float, *, only_if_heavy: bool = False) -> None:
        """Wait for a turn, which lapses after `seconds`."""
        with self._changed:
            tenant, now = self._tenants[tenant_id], time.monotonic()
            if holder in self._taken and self._taken[holder].lapses_at > now:
                return
            if only_if_heavy and not self._is_heavy(tenant, now):
                self._grant(holder, tenant, seconds)
                return
        with tenant.line, self._changed:
            while (pause := self._pause_for(tenant)) > 0:
                self._changed.wait(pause)
            self._grant(holder, tenant, seconds)

    def end(self, holder: object) -> None:
        with self._changed:
            if self._taken.pop(holder, None):
                self._changed.notify_all()

    def _grant(self, holder: object, tenant: _Tenant, seconds: float) -> None:
        now = time.monotonic()
        tenant.recent, tenant.last_at = tenant.rate(now) + 1, now
        self._taken[holder] = _Turn(tenant, now, now + seconds)

    def _is_heavy(self, tenant: _Tenant, now: float) -> bool:
        return tenant.rate(now) > HEAVY_RATE and any(
            other is not tenant and now - other.last_at < ACTIVE_SECONDS for other in self._tenants.values()
        )

    def _pause_for(self, tenant: _Tenant) -> float:
        now = time.monotonic()
        live = [turn for turn in self._taken.values() if turn.lapses_at > now]
        own = sorted(turn.lapses_at for turn in live if turn.tenant is tenant)
        if not self._is_heavy(tenant, now):
            return own[-TURNS_PER_TENANT] - now if len(own) >= TURNS_PER_TENANT else 0
        # Half, so that two tenants of like weight run side by side.
        lighter = [turn for turn in live if turn.tenant.rate(now) < tenant.rate(now) / 2]
        return max([now, *own, *(turn.began_at + PRECEDENCE_SECONDS for turn in lighter)]) - now
