"""What the node durably remembers of a session, so that a restarted node can go on."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from runtimes.base.durable import read_json, write_json
from runtimes.protocol.wire import Fields

RECORD = "record.json"
# The phases in which a sandbox may exist.
LIVE_PHASES = ("starting", "resuming", "running", "suspending", "stopping", "quarantined")


@dataclass
class Record:
    phase: str = "suspended"
    generation: int = 0
    # The latest order, and its answer once there is one.
    operation: int = 0
    outcome: Fields | None = None
    spec: Fields = field(default_factory=dict)
    origin: dict[str, str] = field(default_factory=dict)
    # How the sandbox was last launched: {memory, reason, detail}.
    launched: Fields = field(default_factory=dict)
    # Why there is no snapshot: {reason, detail}.
    stopped: Fields = field(default_factory=dict)
    # Why its snapshot may not be run on from, until a launch has dealt with that: {reason, detail}.
    restart_due: Fields = field(default_factory=dict)
    # What was lost and no command has been told of yet: {kind, detail}.
    notices: list[dict[str, str]] = field(default_factory=list)
    boot_id: str = ""
    hold_until: float = 0.0
    format: int = 1

    @classmethod
    def load(cls, folder: Path) -> "Record":
        try:
            return cls(**read_json(folder / RECORD))
        except FileNotFoundError:
            return cls()

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write_json(folder / RECORD, asdict(self))


def current_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
