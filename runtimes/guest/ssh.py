"""One ssh connection, served by the image's OpenSSH on this stream. It listens on no port.

The host has already checked who is calling, so the server asks for nothing. It runs as the user, and can
therefore give no more than a command has.
"""

import glob
import json
import os
import shlex
import shutil
import signal
from contextlib import suppress

from runtimes.guest import dev_tty, image, processes
from runtimes.guest.accounts import USER, WORKSPACE
from runtimes.guest.boot import RUN_FOLDER
from runtimes.guest.commands import Command
from runtimes.guest.streams import Refused
from runtimes.guest.window_sizes import window_sizes

_SSHD = "/usr/sbin/sshd"
_SERVE = f'ssh-keygen -q -t ed25519 -N "" -f "$1/key" && exec {_SSHD} -i -e -h "$1/key" -f "$1/sshd_config"'
_CONFIG = """\
PermitEmptyPasswords yes
PubkeyAuthentication no
AllowAgentForwarding no
PermitUserRC no
PrintMotd no
LogLevel ERROR
MaxSessions 64
"""
_MISSING = (
    "The session has no ssh server. Install openssh-server and libnss-wrapper in it, "
    "or use an image that has them, as the default one does."
)


def _find(*patterns: str) -> str:
    for pattern in patterns:
        for path in glob.iglob(pattern):
            return path
    raise Refused("no_ssh_server", _MISSING)


class Ssh(Command):
    _folder = ""

    def start(self) -> None:
        _find(_SSHD)
        sftp = _find("/usr/lib*/*ssh/sftp-server")
        wrapper = _find("/usr/lib*/libnss_wrapper.so", "/usr/lib/*-linux-*/libnss_wrapper.so")
        folder = self._folder = f"{RUN_FOLDER}/ssh-{self.mark}"
        login = {
            "env": processes.environment_for(USER, self.request),
            "shell": image.shell(),
            "workspace": WORKSPACE,
            "tty_fds": dev_tty.substitute_fds(),
        }
        command = shlex.join([*self.request["login_argv"], f"{folder}/login.json"])
        files = {
            # sshd sees only these accounts. The empty password lets the client in without a key. Without a
            # `tty` group it does not try to give each PTY to that group, which only root could do.
            "passwd": f"{USER.name}::{USER.uid}:{USER.uid}::{USER.home}:/bin/sh\n",
            "group": f"{USER.name}:x:{USER.uid}:\n",
            "sshd_config": f"{_CONFIG}Subsystem sftp {sftp}\nForceCommand exec {command}\n",
            "login.json": json.dumps(login),
        }
        os.mkdir(folder, 0o700)
        for name, text in files.items():
            with open(f"{folder}/{name}", "w") as file:
                file.write(text)
        # Last, or the user could put links where root is about to write.
        os.chown(folder, USER.uid, USER.uid)
        self.request |= {
            "argv": ["/bin/sh", "-c", _SERVE, "sh", folder],
            "user": USER.name,
            "cwd": "/",
            "stdin": True,
            "env": {
                "LD_PRELOAD": wrapper,
                "NSS_WRAPPER_PASSWD": f"{folder}/passwd",
                "NSS_WRAPPER_GROUP": f"{folder}/group",
            },
        }
        super().start()

    def on_input(self, data: bytes) -> None:
        # Any packet may resize one of the server's PTYs, whose size before that must be known.
        window_sizes.check()
        super().on_input(data)
        window_sizes.check_soon()

    def end_processes(self) -> None:
        """Only the server. What a login has left under nohup or tmux lives on, as on any other machine."""
        processes.send_signal([-self._pid] if self._pid else [], signal.SIGTERM)
        self.on_tree_gone()

    def close(self) -> None:
        super().close()
        if self._folder:
            with suppress(OSError, RecursionError):
                shutil.rmtree(self._folder)
