"""The volume claims of sessions and checkpoints, each known by the folder that holds its state.

A Pod makes each copy. Cloning a claim is not used: it needs a CSI driver that offers it, and any other
provisioner would silently give an empty volume.
"""

import asyncio
import os
import secrets
import shutil
from pathlib import Path
from weakref import WeakValueDictionary

from runtimes.base.errors import RuntimeFailure
from runtimes.drivers.kubernetes import manifests, statuses
from runtimes.drivers.kubernetes.api import Api, Json, attempts
from runtimes.drivers.kubernetes.manifests import SESSION, Manifests, name_of
from runtimes.drivers.kubernetes.pods import START_SECONDS, Pods
from runtimes.drivers.kubernetes.settings import Settings
from runtimes.drivers.kubernetes.state import State
from runtimes.guest.pod_jobs import FIRST_ERRNO


def claim_of(folder: Path) -> str:
    return State.load(folder).claim or name_of(folder.name)


class Claims:
    def __init__(self, api: Api, pods: Pods, settings: Settings, removal_seconds: float) -> None:
        self._api, self._pods, self._settings, self._removal_seconds = api, pods, settings, removal_seconds
        # A claim serves one machine at a time, so copies of one source take turns.
        self._sources: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()

    async def create(self, folder: Path, name: str, size_mb: int) -> None:
        await self._api.create(self._api.claims, manifests.claim(self._settings, folder.name, name, size_mb))

    async def require(self, folder: Path) -> None:
        if await self._api.get(f"{self._api.claims}/{(name := claim_of(folder))}") is None:
            raise RuntimeFailure(f"The cluster no longer has its volume claim, {name}.")

    async def copy(self, source: Path, target: Path, pod_manifests: Manifests) -> None:
        """Give `target` a new claim with the files of `source`. If that fails, it keeps the one it has."""
        original, name = State.load(source), f"{name_of(target.name)}-{secrets.token_hex(4)}"
        if original.may_have_pod or State.load(target).may_have_pod:
            raise RuntimeFailure("Its Pod has not been seen to stop, and may still be writing.")
        await self.remove_unused(target)
        await asyncio.to_thread(State.update, target, unused_claim=name)
        try:
            if original.has_folders:
                await self.require(source)
                async with self._sources.setdefault(source, asyncio.Lock()):
                    await self.create(target, name, original.claimed_mb)
                    await self._run(pod_manifests.copier(target.name, claim_of(source), name))
            await asyncio.to_thread(
                State.update,
                target,
                claim=name,
                unused_claim=claim_of(target),
                claimed_mb=original.claimed_mb if original.has_folders else 0,
                runtime_class=pod_manifests.runtime_class,
                has_folders=original.has_folders,
                has_input=False,
            )
        finally:
            await self.remove_unused(target)

    async def _run(self, copier: Json) -> None:
        async with self._pods.temporary(copier) as name:
            pod = await self._pods.wait(
                name, lambda pod: statuses.states(pod, "terminated"), scheduling_seconds=START_SECONDS / 2
            )
        if status := statuses.states(pod, "terminated")[0]["exitCode"]:
            cause = os.strerror(status - FIRST_ERRNO) if FIRST_ERRNO < status < 126 else f"status {status}"
            raise RuntimeFailure(f"The Pod could not copy the files: {cause}.")

    async def remove_unused(self, folder: Path) -> None:
        if name := State.load(folder).unused_claim:
            await self._api.delete(f"{self._api.claims}/{name}")
            await asyncio.to_thread(State.update, folder, unused_claim="")

    async def erase(self, folder: Path) -> None:
        await self._pods.delete_all(f"{SESSION}={folder.name}")
        await self.remove_unused(folder)
        await self._api.delete(claim := f"{self._api.claims}/{claim_of(folder)}")
        async for _ in attempts(self._removal_seconds):
            if await self._api.get(claim) is None:
                await asyncio.to_thread(shutil.rmtree, folder)
                return
        raise RuntimeFailure("Kubernetes has not removed its volume claim yet.")
