"""A session's container: pausing it, saving its memory and ending it.

A checkpoint stays in the engine, which restores it only into the container that it was taken of. So that
container is kept while the session sleeps, and the snapshot's folder holds only its name.
"""

import secrets
from contextlib import suppress
from pathlib import Path

from docker.errors import APIError

from runtimes.base.durable import write_json
from runtimes.base.errors import RuntimeFailure
from runtimes.drivers.cgroups import DEFAULT_SHARES
from runtimes.drivers.docker.engine import REMOVAL_SECONDS, TRANSFER_SECONDS, Engine, Json
from runtimes.drivers.docker.engine_info import NATIVE
from runtimes.drivers.docker.session_resources import SessionResources

CHECKPOINT_FILE = "docker-checkpoint-v1.json"


class Sandbox:
    def __init__(self, engine: Engine, resources: SessionResources) -> None:
        self._engine, self._resources, self._name = engine, resources, resources.sandbox

    def state(self) -> Json:
        """Empty if there is no container. One that is paused is also `Running`."""
        found = self._engine.container(self._name)
        return found["State"] | {"Runtime": found["HostConfig"]["Runtime"]} if found else {}

    def is_paused_or_stopped(self) -> bool:
        state = self.state()
        return bool(state.get("Paused") or not state.get("Running"))

    def set_cpu_weight(self, weight: float) -> None:
        # It may have just gone, and not every OCI runtime can update a container.
        with suppress(APIError):
            if self.state().get("Running"):
                self._engine.api().update_container(self._name, cpu_shares=round(weight * DEFAULT_SHARES))

    def pause(self) -> None:
        try:
            self._engine.api().pause(self._name)
        except APIError:
            if not self.is_paused_or_stopped():
                raise

    def unpause(self) -> None:
        try:
            self._engine.api().unpause(self._name)
        except APIError:
            if self.state().get("Paused"):
                raise

    def resume(self) -> None:
        self._drop_checkpoints()
        self.unpause()
        if not self.state().get("Running"):
            raise RuntimeFailure("The sandbox has stopped, and cannot go on.")

    def checkpoint(self, folder: Path) -> None:
        # Unpaused, it would run on after the checkpoint and repeat those writes when restored.
        self.pause()
        name = self._save(and_exit=False)
        write_json(folder / CHECKPOINT_FILE, name)
        self._resources.update(checkpoint={"name": name, "note": str(folder / CHECKPOINT_FILE)})

    def has_checkpoint(self) -> bool:
        return "ended" in self._resources.state().checkpoint

    def restore(self, folder: Path) -> None:
        checkpoint = self._resources.state().checkpoint
        if "ended" not in checkpoint or Path(checkpoint["note"]) != folder / CHECKPOINT_FILE:
            raise RuntimeFailure("The Docker engine no longer has its memory.")
        self._resources.update(checkpoint={})
        path = f"/containers/{self._name}/start"
        self._engine.request("POST", path, TRANSFER_SECONDS, params={"checkpoint": checkpoint["name"]})
        self._drop_checkpoints()

    def stop(self) -> None:
        checkpoint = self._resources.state().checkpoint
        # That file is deleted when the node discards the snapshot. The checkpoint must then go too.
        if checkpoint and Path(checkpoint["note"]).exists() and self._end_at_checkpoint(checkpoint):
            return
        self.remove()

    def remove(self) -> None:
        state = self.state()
        # runsc refuses a signal while it is paused, and the engine would then lose track of it.
        if state.get("Paused") and state["Runtime"] not in NATIVE:
            self.unpause()
        self._engine.remove_container(self._name)
        if self._resources.state().checkpoint:
            self._resources.update(checkpoint={})

    def _end_at_checkpoint(self, checkpoint: dict[str, str]) -> bool:
        """End it with no further instruction run. If that is in any doubt, its memory is given up."""
        try:
            if "ended" not in checkpoint:
                if not self.state().get("Paused"):
                    return False
                # The one way to kill it while paused. It comes second, since it kills even if it fails.
                spare = self._save(and_exit=True)
                self._resources.update(checkpoint=checkpoint | {"ended": "yes"})
                self._engine.request("DELETE", f"/containers/{self._name}/checkpoints/{spare}")
            with suppress(APIError):
                self._engine.api().unpause(self._name)
            self._engine.api().wait(self._name, timeout=REMOVAL_SECONDS)
        except (APIError, OSError):
            return False
        return True

    def _save(self, *, and_exit: bool) -> str:
        body = {"CheckpointID": secrets.token_hex(8), "Exit": and_exit}
        self._engine.request("POST", f"/containers/{self._name}/checkpoints", TRANSFER_SECONDS, json=body)
        return str(body["CheckpointID"])

    def _drop_checkpoints(self) -> None:
        if self._resources.state().checkpoint:
            self._resources.update(checkpoint={})
        # An engine that is not experimental has no such call.
        with suppress(APIError):
            path = f"/containers/{self._name}/checkpoints"
            for checkpoint in self._engine.request("GET", path).json() or []:
                self._engine.request("DELETE", f"{path}/{checkpoint['Name']}")
