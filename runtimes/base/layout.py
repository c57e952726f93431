"""Where an installation keeps its state."""

import os
from dataclasses import dataclass
from pathlib import Path

# In the node's folder, and in a driver's: it holds a folder for each checkpoint.
CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Layout:
    data: Path
    images: Path

    @classmethod
    def from_environment(cls) -> "Layout":
        user_data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
        data = Path(os.environ.get("STOCKADE_DATA") or user_data / "stockade").expanduser().resolve()
        images = Path(os.environ.get("STOCKADE_IMAGES") or data / "store").expanduser().resolve()
        return cls(data=data, images=images)

    @property
    def node(self) -> Path:
        """Volumes, snapshots, logs and the journal. Only root may enter it."""
        return self.data / "node"

    @property
    def database(self) -> Path:
        return self.data / "stockade.sqlite3"

    @property
    def blobs(self) -> Path:
        return self.data / "blobs"

    @property
    def services_note(self) -> Path:
        """Lists what is kept in a service rather than in this folder: `database`, `storage` or both."""
        return self.data / "services-v1.json"

    @property
    def database_copies(self) -> Path:
        """The database as it was before each of the last few migrations."""
        return self.data / "before-migrating"

    def sessions_of(self, driver: str) -> list[str]:
        """Those that have a folder inside the driver's own."""
        return [folder.name for folder in (self.node / driver).glob("?" * 32)]

    @property
    def node_socket(self) -> Path:
        return self.data / "node.sock"
