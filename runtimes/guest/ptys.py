"""Making a PTY, and setting its size."""

import fcntl
import os
import struct
import termios

from runtimes.guest.accounts import Account
from runtimes.guest.modes import IUTF8, get_modes, set_modes
from runtimes.guest.streams import Message

_TIOCGPTN = 0x80045430


def open_pty(account: Account, size: Message) -> tuple[int, int]:
    master, replica = os.openpty()
    try:
        os.fchown(replica, account.uid, account.uid)
        modes = get_modes(replica)
        # Otherwise Backspace would erase one byte of a character.
        set_modes(replica, modes._replace(input=modes.input | IUTF8))
        set_size(master, size)
    except BaseException:
        os.close(master)
        os.close(replica)
        raise
    return master, replica


def replica_path(master: int) -> str:
    (number,) = struct.unpack("I", fcntl.ioctl(master, _TIOCGPTN, bytes(4)))
    return f"/dev/pts/{number}"


def set_size(master: int, size: Message) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", size["rows"], size["cols"], 0, 0))
