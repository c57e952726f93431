"""What the client commands have in common: a client, errors, and printing."""

import json
import os
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import wraps

from stockade import Client, StockadeError

RETRY_SECONDS = 30
BROKEN_PIPE = 141
_INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji are spelled with these.
_ADVICE = {
    "tenant_required": "With this command, set STOCKADE_TENANT.",
    "unreachable": "Is it running, and is STOCKADE_URL right?",
    "restart_needed": "With this command, add --allow-restart.",
    "review_required": "Files can also leave through /output and `stockade artifacts --publish`.",
}

Work = Callable[[Client, Namespace], int | None]


class Failure(StockadeError):
    def __init__(self, detail: str, code: str = "usage") -> None:
        super().__init__(code, detail)


def with_client(failed: int = 1) -> Callable[[Work], Callable[[Namespace], int]]:
    def decorate(work: Work) -> Callable[[Namespace], int]:
        @wraps(work)
        def command(arguments: Namespace) -> int:
            try:
                with Client(retry_seconds=RETRY_SECONDS) as client:
                    return work(client, arguments) or 0
            except BrokenPipeError:
                # Or Python would complain again as it flushes at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return BROKEN_PIPE
            except StockadeError as error:
                code, detail = error.code, f"{error.detail} {_ADVICE.get(error.code, '')}".strip()
            except OSError as error:
                code, detail = (
                    "local_error",
                    f"{error.filename}: {error.strerror}." if error.filename else str(error),
                )
            if arguments.json:
                print(json.dumps({"error": {"code": code, "detail": detail}}), file=sys.stderr)
            else:
                warn(detail)
            return failed

        return command

    return decorate


def label(text: str) -> str:
    """A name that a sandbox chose must not drive the terminal, so controls are shown as escapes."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in _INVISIBLE_CATEGORIES and character not in _JOINERS
        else character
        for character in text
    )


def warn(text: str) -> None:
    print(f"stockade: {label(text)}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(headings), *([label(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
