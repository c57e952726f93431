"""The Kubernetes driver."""

import asyncio
import hashlib
import logging
import math
import time
from contextlib import suppress
from pathlib import Path

from runtimes.base import importer
from runtimes.base.errors import RuntimeFailure, Unschedulable, Unsupported
from runtimes.base.layout import CHECKPOINTS, Layout
from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.base.waiting import in_background
from runtimes.drivers import gpu_resource, with_defaults
from runtimes.drivers.contract import ByteStream, Inspection
from runtimes.drivers.kubernetes import execs, files, statuses
from runtimes.drivers.kubernetes.api import Api, Unreachable, attempts
from runtimes.drivers.kubernetes.claims import Claims, claim_of
from runtimes.drivers.kubernetes.manifests import ROLE, SESSION, Manifests, command, name_of
from runtimes.drivers.kubernetes.pods import START_SECONDS, Pods
from runtimes.drivers.kubernetes.preflight import NOT_ENFORCED, Preflight
from runtimes.drivers.kubernetes.repository import Repository
from runtimes.drivers.kubernetes.settings import Settings
from runtimes.drivers.kubernetes.state import State
from runtimes.guest import pod, pod_jobs
from runtimes.images.agents import AgentStore
from runtimes.images.image_store import ImageStore
from runtimes.protocol.specs import BuildInfo, Capabilities, Options, Origin, Spec

# The API says nothing of the runtime's version, and no snapshot depends on it.
BUILD = BuildInfo(f"sha256:{hashlib.sha256(b'Kubernetes').hexdigest()}", "cluster")
# Multiples of the agent's timeout: for a kubelet to confirm a stop, and for an exec to reopen.
STOP_TIMEOUT_FACTOR, EXEC_TIMEOUT_FACTOR = 2, 4
# Nothing can be stopped while the API server is away, so giving up sooner would only quarantine everything.
OUTAGE_SECONDS = 1800
SCHEDULING_POLL_SECONDS = 1
_NO_FREEZER = "Kubernetes can neither freeze a Pod nor save its memory."

log = logging.getLogger(__name__)


class KubernetesRuntime:
    name = "kubernetes"

    def __init__(self, layout: Layout, settings: Settings, agent_seconds: float) -> None:
        self._settings, self._layout, self._root = settings, layout, layout.node / self.name
        layout.node.mkdir(mode=0o700, parents=True, exist_ok=True)
        (pushed := self._root / "pushed").mkdir(parents=True, exist_ok=True)
        self._api, self._images = Api(settings.namespace), ImageStore(layout.images)
        self._agent = (agents := AgentStore(layout.images)).ensure_current()
        agent_folder = agents.by_digest(self._agent)
        assert agent_folder
        self.repository = Repository(settings, pushed, agent_folder)
        self._pods = Pods(self._api, STOP_TIMEOUT_FACTOR * agent_seconds)
        self._preflight = Preflight(self._api, self._pods, self._manifests)
        self._exec_seconds = EXEC_TIMEOUT_FACTOR * agent_seconds
        self._claims = Claims(self._api, self._pods, settings, self._exec_seconds)
        self._inputs: dict[str, Path] = {}
        # Why each has no machine, as last seen.
        self._unschedulable: dict[str, str] = {}
        self._scheduling_poll: asyncio.Task[None] | None = None
        self._listener: asyncio.Server | None = None

    async def _manifests(self, runtime_class: str) -> Manifests:
        return Manifests(
            self._settings, runtime_class, await asyncio.to_thread(self.repository.reference, None)
        )

    def _state(self, session: str) -> State:
        return State.load(self._root / session)

    async def _update_state(self, session: str, **changes: object) -> None:
        await asyncio.to_thread(State.update, self._root / session, **changes)

    async def capabilities(self, options: Options) -> Capabilities:
        return self._preflight.last_known(with_defaults(self.name, options)["runtime_class"])

    def builds(self) -> list[BuildInfo]:
        return [BUILD]

    async def recover(self) -> None:
        try:
            self._listener = await asyncio.start_server(
                lambda _, writer: writer.close(), *self._settings.canary, reuse_port=True
            )
        except OSError as error:
            raise Unsupported(f"The node cannot listen on STOCKADE_KUBERNETES_CANARY: {error}.") from None
        # A cluster that is away must not keep the node from its other drivers.
        with suppress(RuntimeFailure):
            await self._pods.delete_all(f"{ROLE} in (reader, copier, canary, control)")

    async def sessions(self) -> list[str]:
        return await asyncio.to_thread(self._layout.sessions_of, self.name)

    async def stored_bytes(self, session: str) -> int:
        """The whole claim, which is what block storage sets aside. Its use cannot be seen from here."""
        return self._state(session).claimed_mb * MIB

    async def create(self, session: str, spec: Spec, origin: Origin | None = None, *, inputs: Path) -> Origin:
        if origin:
            raise Unsupported(_NO_FREEZER)
        if spec.allow_root:
            raise Unsupported("A Kubernetes sandbox has no root.")
        if spec.limits.gpus and not gpu_resource(spec.driver, spec.options):
            raise Unsupported("Its runtime class no longer has GPUs. Set its `limits.gpus` to 0.")
        if (state := self._state(session)).may_have_pod:
            raise RuntimeFailure("The session's last sandbox has not been seen to stop.")
        if (image := self._images.pinned(spec.image, spec.image_digest)) is None:
            raise RuntimeFailure(f"The image {spec.image} is not on this node.")
        runtime_class = with_defaults(self.name, spec.options)["runtime_class"]
        try:
            await self._preflight.require(runtime_class)
        except Unschedulable:
            await self._update_state(session, runtime_class=runtime_class)
            raise
        reference = await asyncio.to_thread(self.repository.reference, image)
        manifest = (await self._manifests(runtime_class)).sandbox(
            session, claim_of(self._root / session), spec, reference, is_first=not state.has_folders
        )
        await self._ensure_claim(session, state, spec, inputs)
        self._inputs[session] = inputs
        for _ in range(2):
            await self._update_state(session, runtime_class=runtime_class, may_have_pod=True, probed=False)
            if made := await self._api.create(self._api.pods, manifest):
                await self._update_state(session, pod_uid=made["metadata"]["uid"])
                return {"build": BUILD.digest, "image": image.digest, "agent": self._agent}
            # One that was never released, or that an older copy of the node's folder knows nothing of.
            await self.stop(session)
        raise RuntimeFailure("The session's last Pod is still in the cluster.")

    async def _ensure_claim(self, session: str, state: State, spec: Spec, inputs: Path) -> None:
        await self._claims.remove_unused(folder := self._root / session)
        if state.has_folders:
            await self._claims.require(folder)
            return
        size_mb = spec.limits.disk_mb + math.ceil(await asyncio.to_thread(allocated_bytes, inputs) / MIB)
        await self._update_state(session, claimed_mb=size_mb)
        await self._claims.create(folder, claim_of(folder), size_mb)

    async def start(self, session: str) -> None:
        """Kubernetes has started the agent by itself, which runs nothing until the node greets it."""
        try:
            await self._pods.wait(name := name_of(session), statuses.is_running)
        except Unschedulable as why:
            self._unschedulable[session] = str(why)
            raise
        except RuntimeFailure:
            self.repository.clear_cache()
            raise
        # Each machine enforces the policy for itself, and may be late to.
        probe = command(pod_jobs.probe, *self._settings.canary, pod_jobs.BLOCKED)
        found = await execs.finish(await self._api.execute(name, "channel", probe))
        if found.status != pod_jobs.BLOCKED:
            raise Unsupported(
                NOT_ENFORCED if found.status == pod_jobs.REACHED else "Its network was not checked."
            )
        if not self._state(session).has_input:
            if (inputs := self._inputs.get(session)) is None:
                raise RuntimeFailure("The node restarted before it had filled /input.")
            if any(inputs.iterdir()):
                filler = await self._api.execute(name, "channel", command(pod_jobs.fill_input))
                await files.send_input(filler, inputs)
        await self._update_state(session, probed=True, has_folders=True, has_input=True)

    async def connect(self, session: str) -> ByteStream:
        if not self._state(session).probed:
            await self.start(session)
        name, last_outage = name_of(session), 0.0
        async for elapsed in attempts(OUTAGE_SECONDS):
            try:
                if not (await self._inspect_pod(session)).alive:
                    raise Unsupported("The sandbox is not running.")
            except Unreachable:
                last_outage = elapsed
                continue
            try:
                return await execs.attach(await self._api.execute(name, "channel", command(pod.attach)))
            except RuntimeFailure:
                if elapsed - last_outage > self._exec_seconds:
                    raise
        raise RuntimeFailure(f"Kubernetes could not be reached for {OUTAGE_SECONDS} s.")

    async def inspect(self, session: str) -> Inspection:
        if why := self._unschedulable.get(session):
            if self._scheduling_poll is None or self._scheduling_poll.done():
                self._scheduling_poll = in_background(self._poll_scheduling())
            return Inspection(alive=True, unplaced=why)
        if (state := self._state(session)).runtime_class and not state.may_have_pod:
            return Inspection(alive=False, unplaced=self._preflight.why_canary_waits(state.runtime_class))
        try:
            return await self._inspect_pod(session)
        except RuntimeFailure:
            return Inspection(alive=True)

    async def _inspect_pod(self, session: str) -> Inspection:
        found = await self._pods.get(name_of(session)) if self._state(session).may_have_pod else None
        if found is None:
            return Inspection(alive=False)
        return Inspection(not statuses.why_ended(found), out_of_memory=statuses.ran_out_of_memory(found))

    async def _poll_scheduling(self) -> None:
        """One request for all of them, however many wait."""
        asked, began = list(self._unschedulable), time.monotonic()
        with suppress(RuntimeFailure):
            found = await self._api.items(
                self._api.pods, labelSelector=f"{ROLE}=sandbox", fieldSelector="spec.nodeName="
            )
            why = {each["metadata"]["labels"][SESSION]: statuses.why_unschedulable(each) for each in found}
            for session in self._unschedulable.keys() & asked:
                if why.get(session):
                    self._unschedulable[session] = why[session]
                else:
                    del self._unschedulable[session]
        await asyncio.sleep(max(SCHEDULING_POLL_SECONDS / 2, time.monotonic() - began))

    async def flush(self, session: str) -> None:
        await self.freeze(session)

    async def set_cpu_weight(self, session: str, weight: float) -> None:
        """The kubelet weighs a Pod by the CPU that it requests."""

    async def resize(self, session: str, spec: Spec) -> None:
        """None of a Pod's own limits changes while it runs."""

    async def freeze(self, session: str) -> None:
        raise Unsupported(_NO_FREEZER)

    async def snapshot(self, session: str, folder: Path) -> None:
        raise Unsupported(_NO_FREEZER)

    async def restore(self, session: str, folder: Path) -> None:
        raise Unsupported(_NO_FREEZER)

    async def thaw(self, session: str) -> None:
        """It is never frozen."""

    async def check_snapshot(self, session: str, folder: Path) -> None:
        """It takes none."""

    async def proceed(self, session: str) -> None:
        """It is never paused."""

    async def copy_output(
        self, session: str, draft: Path, paths: list[str] | None, budget: importer.Budget
    ) -> None:
        importer.check_paths(paths)
        if (state := self._state(session)).may_have_pod:
            raise RuntimeFailure("Its Pod has not been seen to stop, and may still be writing.")
        if not state.has_folders:
            files.write_empty(draft, budget)
            return
        await self._claims.require(folder := self._root / session)
        manifest = (await self._manifests(state.runtime_class)).reader(session, claim_of(folder))
        async with self._pods.temporary(manifest) as name:
            await self._pods.wait(name, statuses.is_running, scheduling_seconds=START_SECONDS / 2)
            reader = await self._api.execute(name, "reader", command(pod_jobs.send_output))
            await files.fetch_output(reader, draft, paths, budget)

    async def stop(self, session: str) -> None:
        self._unschedulable.pop(session, None)
        self._inputs.pop(session, None)
        if (state := self._state(session)).may_have_pod:
            await self._pods.stop(name_of(session), state.pod_uid, claim_of(self._root / session))
            # Saved first: deleting the Pod also deletes the kubelet's confirmation.
            await self._update_state(session, may_have_pod=False, pod_uid="", probed=False)
            try:
                await self._pods.release(name_of(session))
            except RuntimeFailure as failure:
                log.warning("The stopped Pod of session %s stays until its next start. %s", session, failure)

    async def destroy(self, session: str) -> None:
        # Another driver's session must not wait for this cluster.
        if not (folder := self._root / session).exists():
            return
        await self.stop(session)
        if await self._pods.get(name_of(session)):
            await self._update_state(session, may_have_pod=True)
            await self.stop(session)
        await self._claims.erase(folder)

    async def copy_volume(self, session: str, checkpoint: str) -> None:
        await self._copy(self._root / session, self._root / CHECKPOINTS / checkpoint)

    async def seal_checkpoint(self, checkpoint: str) -> None:
        """The copy was flushed as it was made."""

    async def replace_volume(self, session: str, checkpoint: str) -> None:
        if not State.load(source := self._root / CHECKPOINTS / checkpoint).claim:
            raise RuntimeFailure("The checkpoint's files are not on this node.")
        await self._copy(source, self._root / session)

    async def _copy(self, source: Path, target: Path) -> None:
        await self._claims.copy(source, target, await self._manifests(State.load(source).runtime_class))

    async def erase_checkpoint(self, checkpoint: str) -> None:
        if (folder := self._root / CHECKPOINTS / checkpoint).exists():
            await self._claims.erase(folder)

    async def checkpoint_bytes(self, checkpoint: str) -> int:
        return State.load(self._root / CHECKPOINTS / checkpoint).claimed_mb * MIB
