"""Notices when a persistent shell has been replaced, by remembering which shell last had each name."""

import logging
from contextlib import suppress
from pathlib import Path

from runtimes.base.durable import read_json, write_json
from runtimes.channel.flow import ERRORS, OUTPUT
from runtimes.drivers.link import Link
from runtimes.drivers.streams import ANSWER_SECONDS, GuestMessage, Transfer, guest_text
from runtimes.protocol.records import Notice

FILE_NAME = "shells-v1.json"
MAX_NAMES = 1000
# An agent of the first release gives its shells no id.
_NO_ID, _ENDED = "", "ended"
# That agent sets a new shell up with one line, so the shell's first command is on its second.
_PROBE, _PROBE_IN_NEW_SHELL = r"\builtin echo line=${BASH_LINENO-}.", b"line=2."

log = logging.getLogger(__name__)


class _Probe(Transfer):
    # The shell may be under `set -x`.
    lanes = (OUTPUT, ERRORS)


class Shells:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._ids: dict[str, str] = {}
        # A power cut can leave the file empty.
        with suppress(OSError, ValueError):
            self._ids = read_json(self._path)["ids"]

    def notices_for(self, name: str, opening: GuestMessage) -> list[Notice]:
        """For a command that has just started in the shell of this name."""
        before, now = self._ids.get(name), guest_text(opening.get("shell_id", _NO_ID), 32)
        if before != now:
            self._remember(name, now)
        if before in (None, now):
            return []
        detail = (
            f'The shell "{name}" had ended, so this command got a new one. '
            "Its directory, variables, functions and jobs were not carried over."
        )
        return [{"kind": "shell_reset", "detail": detail}]

    def needs_probe(self, request: GuestMessage) -> bool:
        return "shell" in request and self._ids.get(request["shell"]) == _NO_ID

    async def probe(self, link: Link, request: GuestMessage) -> None:
        """Ask the shell itself whether it is new, where the agent cannot say."""
        probe = _Probe()
        same = {name: request[name] for name in ("type", "shell", "user", "env")}
        link.open(probe, same | {"script": _PROBE, "exports": {}, "stdin": False})
        try:
            await probe.changes.until(lambda: not probe.attached, ANSWER_SECONDS)
        finally:
            probe.release()
        if _PROBE_IN_NEW_SHELL in await probe.read():
            self._remember(request["shell"], _ENDED)

    def stored(self) -> dict[str, dict[str, str]]:
        return {"ids": dict(self._ids)}

    def _remember(self, name: str, shell_id: str) -> None:
        self._ids.pop(name, None)
        self._ids = dict([*self._ids.items(), (name, shell_id)][-MAX_NAMES:])
        try:
            write_json(self._path, self.stored(), sync=False)
        except OSError as error:
            log.warning("Cannot store a session's shells: %s", error)
