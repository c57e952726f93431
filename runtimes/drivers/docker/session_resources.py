"""A session's or a checkpoint's stored state on the node, and the names of its containers and volumes."""

import copy
import hashlib
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runtimes.base.durable import read_json, sync_path, write_json
from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import CHECKPOINTS, Layout
from runtimes.drivers.docker import containers

FORMAT = 1
# Backups leave out every `run`, so that a restored copy shares nothing in the engine with its original.
_RUN = "run"


def root_of(layout: Layout) -> Path:
    return layout.node / "docker"


def installation_of(layout: Layout) -> str:
    """Random, since machines may share an engine, and by path, since a data folder may be copied."""
    path = root_of(layout) / _RUN / "installation-v1.json"
    if not path.exists():
        layout.node.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, secrets.token_hex(16))
    return hashlib.sha256(f"{read_json(path)}:{layout.node}".encode()).hexdigest()[:12]


@dataclass
class State:
    format: int = FORMAT
    # Whether the engine has the durable volumes, and /input, whole.
    has_files: bool = False
    has_input: bool = False
    disk_mb: int = 0
    # The `name` of the container's checkpoint, the snapshot's `note` of it, and whether it `ended` there.
    checkpoint: dict[str, str] = field(default_factory=dict)
    # It ends the names of the volumes in use. A copy gets a new one, so that one write puts it in place.
    suffix: str = ""
    # That of volumes to remove: a copy that is not whole yet, or what a copy has replaced.
    unused_suffix: str | None = None
    # What its files took when they were copied.
    copied_bytes: int = 0


class SessionResources:
    def __init__(self, layout: Layout, installation: str, session: str, *, checkpoint: bool = False) -> None:
        self.folder = (root_of(layout) / CHECKPOINTS if checkpoint else root_of(layout)) / session
        # What a restored backup has left, until the engine has it.
        self.saved_files = self.folder / "files-v1.tar"
        self.labels = {containers.INSTALLATION: installation, containers.SESSION: session}
        self.prefix = f"stockade-{installation}-{session}"
        self.sandbox, self.job = f"{self.prefix}-sandbox", f"{self.prefix}-job"
        self._suffix: str | None = None
        self._state_file = self.folder / _RUN / "state.json"

    @property
    def holder(self) -> str:
        return self.volume("holder")

    def volume(self, name: str) -> str:
        return f"{self.prefix}-{name}{self.state().suffix if self._suffix is None else self._suffix}"

    def with_suffix(self, suffix: str) -> "SessionResources":
        """The same, with the names of another set of volumes."""
        other = copy.copy(self)
        other._suffix = suffix
        return other

    def state(self) -> State:
        with suppress(FileNotFoundError):
            fields = read_json(self._state_file)
            if fields["format"] != FORMAT:
                raise RuntimeFailure(f"{self._state_file} is from a later release of Stockade.")
            return State(**fields)
        return State()

    def update(self, **changes: object) -> None:
        before = asdict(self.state())
        if not self._state_file.exists():
            self._state_file.parent.mkdir(parents=True, exist_ok=True)
            # If a power cut lost these, the volumes would be taken for new and emptied.
            for folder in self._state_file.parents[1:4]:
                sync_path(folder)
        elif before | changes == before:
            return
        write_json(self._state_file, before | changes)
