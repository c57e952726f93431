"""Arguments: the kind of document, and a number if a picture is wanted. The file is on standard input."""

import importlib
import os
import sys
import warnings

import msgspec

from runtimes.base.sizes import MIB
from sessions.formats.documents.messages import MAX_MEMORY_BYTES, Failure, Pixels, Unreadable
from sessions.formats.documents.parser.confinement import confine
from sessions.formats.documents.parser.report import LimitReached, Report


def _answer(kind: str, picture: int | None = None) -> list[bytes]:
    module = importlib.import_module(f"{__package__}.{kind}")
    try:
        confine()
    except (OSError, KeyError, ValueError) as error:
        raise Unreadable(f"This host cannot confine the parser ({error}), so it was not run.") from None
    data = sys.stdin.buffer.read()
    if picture is not None:
        image = module.picture(data, picture)
        return [msgspec.json.encode(Pixels(*image.size)), b"\n", image.tobytes()]
    report = Report()
    try:
        module.read(data, report)
        report.end_page()
    except LimitReached as limit:
        report.stopped = str(limit)
    return [msgspec.json.encode(report.summary()), b"\n", *report.pages]


def _reason(error: Exception) -> str:
    if isinstance(error, Unreadable):
        return str(error)
    if isinstance(error, MemoryError):
        return f"It needs more than {MAX_MEMORY_BYTES // MIB} MiB of memory to read."
    if isinstance(error, ImportError):
        return f"The parser could not load the module {error.name}."
    # A library's message may quote the file, and findings are shown to more people than reviewers.
    return f"It is damaged, or in a form that the parser does not know ({type(error).__name__})."


def main() -> None:
    warnings.simplefilter("ignore")
    try:
        answer = _answer(sys.argv[1], *map(int, sys.argv[2:]))
    except Exception as error:
        error.__traceback__ = None  # Frees what the parser held.
        answer = [msgspec.json.encode(Failure(_reason(error)))]
    sys.stdout.buffer.writelines(answer)
    sys.stdout.buffer.flush()
    os._exit(0)


main()
