"""Makes idle persistent shells release deleted files, which an older gVisor cannot snapshot."""

import os
import shutil
from functools import partial

from runtimes.guest import holders, image, processes, shells
from runtimes.guest.boot import RUN_FOLDER
from runtimes.guest.streams import Stream

_SET_BY_BASH = (
    "BASH*|EUID|UID|PPID|SHELLOPTS|SHLVL|FUNCNAME|GROUPS|LINENO|RANDOM|SRANDOM|SECONDS|EPOCH*|HISTCMD"
    "|PIPESTATUS|DIRSTACK|REPLY|_"
)
# `shopt` is first, since functions may need it to parse. `set` is last, since it may hold -e.
_PRINT_STATE = (
    r"\builtin shopt -p; \builtin compgen -v | while \builtin read -r; do "
    rf'case $REPLY in {_SET_BY_BASH}) ;; *) \builtin declare -p "$REPLY";; esac; done; '
    r"\builtin declare -f; \builtin alias -p; \builtin trap -p; \builtin umask -p; \builtin set +o"
)


class ReleaseShells(Stream):
    def start(self) -> None:
        self._waiting_for = {shell.id for shell in shells.idle() if self._release(shell)}
        if not self._waiting_for:
            self.finish(released=False)

    def _release(self, shell: shells.Shell) -> bool:
        held = {hold.how: hold.path for hold in holders.deleted([shell.pid])}
        # A new bash would not know its jobs.
        has_jobs = any(process.parent == shell.pid for process in processes.living())
        outdated = held.keys() & {"exe", "map"} and not has_jobs
        if not (outdated or "cwd" in held):
            return False
        folder = f"{RUN_FOLDER}/release-{os.urandom(6).hex()}"
        os.mkdir(folder, 0o700)
        os.chown(folder, shell.account.uid, shell.account.uid)
        if "cwd" in held:
            # Not to a parent, where a command's `rm *` would take what it was never meant to.
            shell.leave_deleted_directory(held["cwd"], folder)
        if outdated:
            shell.send_line(f"{{ {_PRINT_STATE}; }} >|{folder}/state || :\n")
            # What bash has read ahead goes with it, so the new one is told nothing sooner.
            again = f"\\builtin exec {image.shell()} {' '.join(shells.OPTIONS)}"
            shell.when_done(partial(self._restore, shell, folder), then=again)
        else:
            shell.when_done(partial(self._on_done, shell, folder))
        return True

    def _restore(self, shell: shells.Shell, folder: str) -> None:
        if shell not in shells.idle():
            self._on_done(shell, folder)
            return
        shell.send_line(f"{shells.SET_UP}\\builtin source {folder}/state\n")
        shell.when_done(partial(self._on_done, shell, folder))

    def _on_done(self, shell: shells.Shell, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self._waiting_for.discard(shell.id)
        if not self._waiting_for:
            self.finish(released=True)
