"""Waiting for a Pod to run, and for its kubelet to say that it has stopped."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from runtimes.base.errors import RuntimeFailure, Unschedulable
from runtimes.drivers.kubernetes import statuses
from runtimes.drivers.kubernetes.api import Api, Json, Unreachable, attempts
from runtimes.drivers.kubernetes.manifests import FINALIZER

# On a session's claim, with its Pod's uid: the operator's confirmation that the Pod's machine is off.
FENCED = "stockade/fenced"
# A new claim makes its Pod unschedulable for a moment.
SCHEDULING_SECONDS = 2
# Long enough to pull an image and attach a disk.
START_SECONDS = 600

log = logging.getLogger(__name__)


class Pods:
    def __init__(self, api: Api, stop_seconds: float) -> None:
        self._api, self._stop_seconds = api, stop_seconds

    async def get(self, name: str) -> Json | None:
        return await self._api.get(f"{self._api.pods}/{name}")

    async def wait(
        self, name: str, done: Callable[[Json], object], *, scheduling_seconds: float = SCHEDULING_SECONDS
    ) -> Json:
        cause = ""
        async for elapsed in attempts(START_SECONDS):
            try:
                pod = await self.get(name)
            except Unreachable as failure:
                cause = str(failure)
                continue
            if pod is None:
                raise RuntimeFailure("Its Pod was deleted.")
            if "deletionTimestamp" not in pod["metadata"] and done(pod):
                return pod
            if why := statuses.why_ended(pod):
                raise RuntimeFailure(why)
            if (why := statuses.why_unschedulable(pod)) and elapsed >= scheduling_seconds:
                raise Unschedulable(why)
            # A runtime that the machine lacks leaves the Pod pending, and shows only among its events.
            if elapsed > 10 and (warning := await self._last_warning(pod)):
                cause = f"{warning['reason']}: {warning['message']!s:.300}"
                if warning["reason"] == "FailedCreatePodSandBox" and warning.get("count", 1) > 1:
                    raise RuntimeFailure(f"Its Pod cannot start: {cause}")
        raise RuntimeFailure(f"Its Pod did not start in {START_SECONDS} s. {cause}")

    async def _last_warning(self, pod: Json) -> Json | None:
        about = f"involvedObject.uid={pod['metadata']['uid']},type=Warning"
        with suppress(Unreachable):
            found = await self._api.items(self._api.events, fieldSelector=about)
            return max(found, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return None

    @asynccontextmanager
    async def temporary(self, manifest: Json) -> AsyncIterator[str]:
        """Runs a Pod within the block. It must not write to a claim in use: its deletion is unconfirmed."""
        name = manifest["metadata"]["name"]
        try:
            await self._api.create(self._api.pods, manifest)
            yield name
        finally:
            with suppress(RuntimeFailure):
                await self._api.delete(f"{self._api.pods}/{name}")

    async def delete_all(self, labels: str) -> None:
        for pod in await self._api.items(self._api.pods, labelSelector=labels):
            await self._api.delete(f"{self._api.pods}/{pod['metadata']['name']}")

    async def stop(self, name: str, uid: str, claim: str) -> None:
        """`uid` is empty if no Pod is known to have been made. A missing Pod is not proof that it stopped."""
        cause = "Its machine has not confirmed that its Pod has stopped."
        async for _ in attempts(self._stop_seconds):
            try:
                if (pod := await self.get(name)) is None and not uid:
                    return
                uid = pod["metadata"]["uid"] if pod else uid
                if (pod and statuses.is_gone(pod)) or await self._is_fenced(claim, uid):
                    return
                if pod is None:
                    cause = "Its Pod was removed before its machine had confirmed the stop."
                    break
                if "deletionTimestamp" not in pod["metadata"]:
                    await self._api.delete(f"{self._api.pods}/{name}")
            except Unreachable as failure:
                cause = str(failure)
        log.warning(
            "%s If that machine is switched off, run: kubectl -n %s annotate --overwrite pvc %s %s=%s",
            *(cause, self._api.namespace, claim, FENCED, uid),
        )
        raise RuntimeFailure(f"{cause} The node's log tells the operator what to do.")

    async def _is_fenced(self, name: str, uid: str) -> bool:
        claim = await self._api.get(f"{self._api.claims}/{name}")
        return claim is not None and claim["metadata"].get("annotations", {}).get(FENCED) == uid

    async def release(self, name: str) -> None:
        """Delete the Pod and its finalizer. Call only once it is known to have stopped."""
        path = f"{self._api.pods}/{name}"
        await self._api.delete(path, gracePeriodSeconds=0)
        await self._api.patch(path, {"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}})
