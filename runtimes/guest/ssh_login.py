"""What sshd runs for every login, command and sftp client: it starts them with the session's variables.

A program of its own. Its argument is the file that runtimes.guest.ssh wrote.
"""

import json
import os
import signal
import sys
from contextlib import suppress

_FROM_SSHD = ("SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "TERM")
_PR_SET_PDEATHSIG = 1


def _hang_up_with_server() -> None:
    """gVisor sends no hang-up when a PTY's master closes, so each lost connection would leave a shell."""
    # Here, since a command with no terminal need not wait for it.
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGHUP))


def main() -> None:
    with open(sys.argv[1]) as file:
        login = json.load(file)
    env = login["env"] | {name: os.environ[name] for name in _FROM_SSHD if name in os.environ}
    command = os.environ.get("SSH_ORIGINAL_COMMAND")
    if "SSH_TTY" in os.environ:
        _hang_up_with_server()
        for fd in login["tty_fds"]:
            os.dup2(0, fd)
        # All else starts at home: scp and sftp take `~/` to mean the folder that they start in.
        if not command:
            with suppress(OSError):
                os.chdir(login["workspace"])
    # Python ignores these, and the shell would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    shell = login["shell"]
    os.execve(shell, [shell, "-c", command] if command else [shell, "-l"], env)


if __name__ == "__main__":
    main()
