"""Watches on directories. The agent keeps their events until they are asked for, through any sleep."""

import errno
import os
import stat
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from runtimes.channel.frames import MAX_PAYLOAD_BYTES, pack
from runtimes.guest.accounts import acting_for
from runtimes.guest.drafts import DRAFT, MOVED, NEW
from runtimes.guest.entries import describe
from runtimes.guest.loop import loop
from runtimes.guest.streams import Message, Refused, Stream

MAX_WATCHES, MAX_FOLDERS, MAX_EVENTS = 64, 8192, 10_000
_MOVED_FROM, _MOVED_TO, _CREATE = 0x40, 0x80, 0x100
_OVERFLOW, _IGNORED, _ONLY_FOLDERS, _IS_FOLDER = 0x4000, 0x8000, 0x1000000, 0x40000000
_KINDS = {
    0x2: "write",
    0x4: "chmod",
    _MOVED_FROM: "rename",
    _MOVED_TO: "create",
    _CREATE: "create",
    0x200: "remove",
}
_HEAD = struct.Struct("iIII")

_watches: dict[str, "Watch"] = {}


@cache
def _ctypes() -> tuple[Any, Any]:
    # Here, since it would add to every sandbox's memory.
    import ctypes

    return ctypes, ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> int:
    ctypes, libc = _ctypes()
    if (outcome := getattr(libc, name)(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(outcome)


class Watch:
    def __init__(self, request: Message) -> None:
        self._request, self._top = request, os.fsencode(request["path"])
        self.path = request["path"]
        self._folders: dict[int, bytes] = {}
        self._upload = (0, False)
        self.events: deque[Message] = deque()
        self.overflowed = False
        self.on_events: Callable[[], object] | None = None
        self._fd = _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            with acting_for(request):
                if not stat.S_ISDIR(os.stat(self._top).st_mode):
                    raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
                self._add(b"", report_existing=False)
        except BaseException:
            os.close(self._fd)
            raise
        loop.readers[self._fd] = self.read

    def close(self) -> None:
        del loop.readers[self._fd]
        os.close(self._fd)

    def _add(self, first: bytes, *, report_existing: bool) -> None:
        """What was made in a new folder before its watch began would otherwise go unreported."""
        waiting = [first]
        for folder in waiting:
            if len(self._folders) >= MAX_FOLDERS:
                raise Refused("too_many_watches", f"A watch may cover {MAX_FOLDERS} directories.")
            path = os.path.join(self._top, folder)
            try:
                self._folders[_call("inotify_add_watch", self._fd, path, sum(_KINDS) | _ONLY_FOLDERS)] = (
                    folder
                )
                found = list(os.scandir(path)) if self._request["recursive"] else []
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                if not folder:
                    raise
                continue
            for entry in found:
                if entry.name.startswith(DRAFT.encode()):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(os.path.join(folder, entry.name))
                if report_existing:
                    self._add_event(name := os.path.join(folder, entry.name), "create")
                    with suppress(OSError):
                        if entry.is_file(follow_symlinks=False) and entry.stat().st_size:
                            self._add_event(name, "write")

    def read(self) -> None:
        with suppress(BlockingIOError), acting_for(self._request):
            data, offset = os.read(self._fd, 65536), 0
            while offset < len(data):
                folder, mask, cookie, length = _HEAD.unpack_from(data, offset)
                offset += _HEAD.size + length
                try:
                    self._on_inotify_event(folder, mask, cookie, data[offset - length : offset].rstrip(b"\0"))
                except (Refused, OSError):
                    self.overflowed = True
        if self.on_events and (self.events or self.overflowed):
            self.on_events()

    def _on_inotify_event(self, folder: int, mask: int, cookie: int, name: bytes) -> None:
        self.overflowed |= bool(mask & _OVERFLOW)
        if mask & _IGNORED:
            self._folders.pop(folder, None)
        if not name or folder not in self._folders:
            return
        path = os.path.join(self._folders[folder], name)
        if name.startswith(DRAFT.encode()):
            if mask & _MOVED_FROM and not name.endswith(MOVED.encode()):
                self._upload = (cookie, name.endswith(NEW.encode()))
        elif mask & _MOVED_TO and cookie == self._upload[0]:
            self._add_upload(path, is_new=self._upload[1])
        else:
            for kind in (kind for bit, kind in _KINDS.items() if mask & bit):
                self._add_event(path, kind)
            if mask & _IS_FOLDER and mask & (_CREATE | _MOVED_TO) and self._request["recursive"]:
                self._add(path, report_existing=bool(mask & _CREATE))

    def _add_upload(self, name: bytes, *, is_new: bool) -> None:
        """It was written aside and renamed, but is reported as E2B's agent does it: open, chown and write."""
        kinds = ["create", "chmod", "write"] if is_new else ["chmod", "write"]
        with suppress(OSError):
            if is_new and not os.lstat(os.path.join(self._top, name)).st_size:
                kinds.remove("write")
        for kind in kinds:
            self._add_event(name, kind)

    def _add_event(self, name: bytes, kind: str) -> None:
        event: Message = {"name": name.decode(errors="backslashreplace"), "type": kind}
        if self._request["entries"]:
            with suppress(OSError):
                event["entry"] = describe(os.path.join(self._top, name), self._request)
        self.overflowed |= len(self.events) >= MAX_EVENTS
        if not self.overflowed:
            self.events.append(event)


def _watch_for(request: Message) -> Watch:
    if (watch := _watches.get(request["watch"])) is None:
        raise Refused("watch_not_found", "There is no such watch. It may have been stopped.")
    return watch


class StartWatch(Stream):
    def start(self) -> None:
        if len(_watches) >= MAX_WATCHES:
            raise Refused("too_many_watches", f"A session may have {MAX_WATCHES} watches. Stop one first.")
        _watches[self.request["watch"]] = Watch(self.request)
        self.finish()


class StopWatch(Stream):
    def start(self) -> None:
        _watch_for(self.request).close()
        del _watches[self.request["watch"]]
        self.finish()


class ReadWatch(Stream):
    """Waits up to `wait_seconds` for the first event."""

    _closed = False

    def start(self) -> None:
        self._watch = _watch_for(self.request)
        self._watch.on_events = None
        self._watch.read()
        self._watch.on_events = lambda: self.attempt(self._answer)
        loop.later(0 if self._watch.events else self.request["wait_seconds"], self._watch.on_events)

    def _answer(self) -> None:
        if self.result is not None or self._closed:
            return
        events, size, watch = [], 0, self._watch
        if watch.overflowed and not watch.events:
            raise Refused(
                "watch_overflowed", "It changed faster than was read, so events were lost. Watch it anew."
            )
        while watch.events and size < MAX_PAYLOAD_BYTES // 4:
            events.append(watch.events.popleft())
            size += len(pack(events[-1]))
        self.finish(events=events, path=watch.path)

    def close(self) -> None:
        self._closed = True
