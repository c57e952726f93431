"""What each release of gVisor can do. Nothing else compares versions."""

from dataclasses import dataclass
from enum import Enum, auto

from runtimes.images.builds import Build, release_of

# gVisor has no maintenance branches: a fix reaches the next weekly release, and no earlier one.
OLD_AFTER_DAYS = 180
UPGRADE_ADVICE = (
    "To upgrade, run `stockade upgrade-gvisor`. It needs a route to gVisor's releases, "
    "or a mirror of them in STOCKADE_GVISOR_URL."
)


class Feature(Enum):
    DEV_TTY = auto()
    LINK_ATTRIBUTES = auto()
    HALF_OPEN_RESTORE = auto()
    # It copies them into the snapshot, through its own memory.
    SAVES_DELETED_FILES = auto()
    SAVES_REPLACED_FILES = auto()
    # Later ones take system calls through seccomp notifications, which the cgroup freezer interrupts fatally.
    SURVIVES_FREEZER = auto()
    NEW_GLIBC_TERMINALS = auto()
    PTY_PACKET_MODE = auto()
    TCFLUSH = auto()
    USER_ATTRIBUTES = auto()
    PINS_CPU_FEATURES = auto()


@dataclass(frozen=True)
class Span:
    since: int = 0
    until: int = 99999999
    # What a build without the feature cannot do, for the warning to the operator.
    missing: str = ""


_RELEASES = {
    Feature.DEV_TTY: Span(20241007, missing="open /dev/tty under tmux"),
    Feature.LINK_ATTRIBUTES: Span(20241021, missing="list a symbolic link without a false error"),
    Feature.HALF_OPEN_RESTORE: Span(20250106, missing="snapshot a session during a TCP handshake"),
    Feature.SAVES_DELETED_FILES: Span(20250304),
    Feature.PTY_PACKET_MODE: Span(20250319, missing="run GNU screen"),
    Feature.SURVIVES_FREEZER: Span(until=20250625),
    Feature.SAVES_REPLACED_FILES: Span(
        20250721, missing="snapshot a process that holds a deleted or replaced file"
    ),
    Feature.PINS_CPU_FEATURES: Span(20250820),
    Feature.NEW_GLIBC_TERMINALS: Span(
        20260316, missing="give a terminal to an image with glibc 2.42 or later"
    ),
    Feature.TCFLUSH: Span(20260413),
    Feature.USER_ATTRIBUTES: Span(20260520),
}


def features_of(version: str) -> frozenset[Feature]:
    release = release_of(version)
    return frozenset(feature for feature, span in _RELEASES.items() if span.since <= release < span.until)


def first_release_with(feature: Feature) -> int:
    return _RELEASES[feature].since


def warning_for(build: Build) -> str:
    """Its age and what it cannot do. Empty for a current build."""
    if build.age_days <= OLD_AFTER_DAYS:
        return ""
    has = features_of(build.version)
    lacks = [span.missing for feature, span in _RELEASES.items() if span.missing and feature not in has]
    text = f"gVisor {build.version} is {build.age_days * 12 // 365} months old"
    text += ", and lacks the security fixes made since."
    return f"{text} It cannot: {'; '.join(lacks)}." if lacks else text
