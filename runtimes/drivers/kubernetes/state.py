"""The node's stored state of a session's claim and Pod, or of a checkpoint's claim."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from runtimes.base.durable import read_json, sync_path, write_json

_NAME = "state-v1.json"


@dataclass
class State:
    runtime_class: str = ""
    # Set before the claim is asked for.
    claimed_mb: int = 0
    has_folders: bool = False
    has_input: bool = False
    # From before a Pod is asked for until it is known to be gone. Its uid comes with the answer.
    may_have_pod: bool = False
    pod_uid: str = ""
    # That Pod has failed to reach the listener.
    probed: bool = False
    # A copy's claim has a name of its own, so that one write puts it in place.
    claim: str = ""
    # One to remove: a copy that is not whole yet, or what a copy has replaced.
    unused_claim: str = ""

    @classmethod
    def load(cls, folder: Path) -> "State":
        with suppress(FileNotFoundError):
            return cls(**read_json(folder / _NAME))
        return cls()

    @classmethod
    def update(cls, folder: Path, **changes: object) -> None:
        if not folder.exists():
            folder.mkdir(parents=True)
            for parent in folder.parents[:2]:
                sync_path(parent)
        write_json(folder / _NAME, asdict(cls.load(folder)) | changes)
