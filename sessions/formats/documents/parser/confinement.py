"""Leaves this process its memory and its pipes, for a limited time."""

import codecs
import importlib
import os
import resource
import signal

from runtimes.terminal.confinement import drop_privileges, restrict_system_calls
from sessions.formats.documents import messages

# Python loads each from a file at its first use.
_CODECS = ("ascii", "cp437", "cp1252", "latin-1", "unicode_escape", "utf-16", "utf-16-be", "utf-16-le")
_PILLOW_MODULES = (
    "ImageColor",
    "ImageFile",
    "BmpImagePlugin",
    "GifImagePlugin",
    "MpoImagePlugin",
    "PngImagePlugin",
)


def confine() -> None:
    for name in _CODECS:
        codecs.lookup(name)
    for name in _PILLOW_MODULES:
        importlib.import_module(f"PIL.{name}")
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_CPU, (messages.MAX_CPU_SECONDS, messages.MAX_CPU_SECONDS + 1))
    # A parent that ignores or blocks these would pass that on.
    for limit in (signal.SIGALRM, signal.SIGXCPU):
        signal.signal(limit, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.alarm(messages.MAX_SECONDS)
    drop_privileges(messages.MAX_MEMORY_BYTES)
    restrict_system_calls()
