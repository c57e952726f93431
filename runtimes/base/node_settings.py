"""The node's own settings."""

import os
from dataclasses import dataclass


def _number(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise SystemExit(f"{name} must be a whole number of at least 1, not {text!r}.")
    return float(text or default)


@dataclass(frozen=True)
class NodeSettings:
    freeze_seconds: float = 5
    agent_seconds: float = 30
    egress_mb_per_hour: float = 50 * 1024

    @classmethod
    def from_environment(cls) -> "NodeSettings":
        return cls(
            freeze_seconds=_number("STOCKADE_FREEZE_SECONDS", cls.freeze_seconds),
            agent_seconds=_number("STOCKADE_AGENT_TIMEOUT_SECONDS", cls.agent_seconds),
            egress_mb_per_hour=_number("STOCKADE_EGRESS_MB_PER_HOUR", cls.egress_mb_per_hour),
        )
