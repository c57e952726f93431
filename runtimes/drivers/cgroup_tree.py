"""Where an installation's sandboxes have their cgroups."""

import asyncio
import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from runtimes.drivers import cgroups, container, systemd_scope

# Of all sandboxes together. The kernel spreads it over the cores, so on each they weigh as one process does.
TOTAL_CPU_WEIGHT = os.cpu_count() or 1


class CgroupTree:
    """A scope that systemd delegates, or else a folder at the top of the host or the container."""

    def __init__(self, hierarchy: cgroups.Hierarchy, name: str) -> None:
        self._hierarchy, self._top = hierarchy, f"{container.cgroup() or ''}/{name}"
        self._scope = (
            systemd_scope.Scope(hierarchy.root, name, TOTAL_CPU_WEIGHT) if hierarchy.under_systemd else None
        )

    async def hold(self) -> None:
        """Before a group is created or adopted. systemd removes an empty scope with all its groups."""
        if self._scope and not self._scope.is_held:
            await asyncio.to_thread(self._scope.hold)

    def release(self) -> None:
        """As the end of this process does. Sandboxes are not disturbed."""
        if self._scope:
            self._scope.release()

    def group(self, session: str) -> cgroups.Cgroup:
        at_top = f"{self._top}/{session}"
        # Version 0.1 started its sandboxes at the top under systemd too.
        if self._scope is None or (self._hierarchy.root / at_top.lstrip("/")).exists():
            return self._hierarchy.group(at_top)
        return cgroups.DelegatedCgroup(self._hierarchy.root, f"{self._scope.path}/{session}")

    def set_cpu_weight(self, session: str, weight: float) -> None:
        # The top too: it is made anew whenever it has been empty, and earlier releases gave it no weight.
        for group, its_weight in (
            (self._hierarchy.group(self._top), TOTAL_CPU_WEIGHT),
            (self.group(session), weight),
        ):
            with suppress(FileNotFoundError):
                group.set_cpu_weight(its_weight)

    def remove_if_empty(self) -> None:
        self._hierarchy.group(self._top).remove_if_childless()


@cache
def tree_of(node_folder: Path) -> CgroupTree:
    """One for all drivers, or each would start the same scope."""
    return CgroupTree(cgroups.detect(), f"stockade-{hashlib.sha256(bytes(node_folder)).hexdigest()[:12]}")
