"""A terminal's modes, by the kernel's own ioctls.

glibc 2.42 and later ask with TCGETS2, which gVisor 20240729 lacks, so `termios.tcgetattr` would fail there.
"""

import fcntl
import struct
from typing import NamedTuple

IUTF8 = 0o40000
_TCGETS, _TCSETS = 0x5401, 0x5402
_LAYOUT = struct.Struct("4IB19s")


class Modes(NamedTuple):
    input: int
    output: int
    control: int
    local: int
    discipline: int
    # By VERASE, VKILL and so on. Zero means that the key is turned off.
    keys: bytes


def get_modes(fd: int) -> Modes:
    return Modes(*_LAYOUT.unpack(fcntl.ioctl(fd, _TCGETS, bytes(_LAYOUT.size))))


def set_modes(fd: int, modes: Modes) -> None:
    fcntl.ioctl(fd, _TCSETS, _LAYOUT.pack(*modes))
