"""The node's own settings."""

import os
from dataclasses import dataclass


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise SystemExit(f"{name} must be a whole number of at least 1, not {text!r}.")
    return float(text or default)


@dataclass(frozen=True)
class Tuning:
    freeze_seconds: float = 5
    agent_seconds: float = 30

    @classmethod
    def from_environment(cls) -> "Tuning":
        return cls(
            freeze_seconds=_seconds("STOCKADE_FREEZE_SECONDS", cls.freeze_seconds),
            agent_seconds=_seconds("STOCKADE_AGENT_TIMEOUT_SECONDS", cls.agent_seconds),
        )
