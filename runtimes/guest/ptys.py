"""Making a PTY, and setting its size."""

import fcntl
import os
import struct
import termios

from runtimes.guest.accounts import Account
from runtimes.guest.streams import Message

_IUTF8 = 0o40000


def open_pty(account: Account, size: Message) -> tuple[int, int]:
    master, replica = os.openpty()
    try:
        os.fchown(replica, account.uid, account.uid)
        modes = termios.tcgetattr(replica)
        # Or Backspace would erase one byte of a character.
        modes[0] |= _IUTF8
        termios.tcsetattr(replica, termios.TCSANOW, modes)
        set_size(master, size)
    except BaseException:
        os.close(master)
        os.close(replica)
        raise
    return master, replica


def set_size(master: int, size: Message) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", size["rows"], size["cols"], 0, 0))
