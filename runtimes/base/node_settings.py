"""The node's own settings."""

import os
import re
from dataclasses import dataclass

NAME_RULE = "have up to 63 lower-case letters, digits and hyphens, with no hyphen at either end"


def is_node_name(text: str) -> bool:
    return bool(re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text))


def _name(default: str) -> str:
    if not is_node_name(text := os.environ.get("STOCKADE_NODE_NAME", "").strip() or default):
        raise SystemExit(f"STOCKADE_NODE_NAME must {NAME_RULE}, not {text!r}.")
    return text


def _number(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise SystemExit(f"{name} must be a whole number of at least 1, not {text!r}.")
    return float(text or default)


@dataclass(frozen=True)
class NodeSettings:
    name: str = "local"
    freeze_seconds: float = 5
    agent_seconds: float = 30
    egress_mb_per_hour: float = 50 * 1024
    image_wait_seconds: float = 0

    @classmethod
    def from_environment(cls) -> "NodeSettings":
        return cls(
            name=_name(cls.name),
            freeze_seconds=_number("STOCKADE_FREEZE_SECONDS", cls.freeze_seconds),
            agent_seconds=_number("STOCKADE_AGENT_TIMEOUT_SECONDS", cls.agent_seconds),
            egress_mb_per_hour=_number("STOCKADE_EGRESS_MB_PER_HOUR", cls.egress_mb_per_hour),
            image_wait_seconds=_number("STOCKADE_IMAGE_WAIT_SECONDS", cls.image_wait_seconds),
        )
