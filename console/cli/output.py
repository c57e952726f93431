"""Progress output for the long-running commands."""

from contextlib import suppress


def say(line: str) -> None:
    # Sessions must still be suspended after the terminal has closed.
    with suppress(OSError):
        print(line, flush=True)
