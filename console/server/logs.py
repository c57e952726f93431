"""Keeping Twisted's own failures in the log."""

import logging
from typing import Any

from twisted.logger import LogLevel, STDLibLogObserver, globalLogBeginner


def configure_logging() -> None:
    logging.basicConfig()
    observers: list[Any] = [_log_twisted_error]
    globalLogBeginner.beginLoggingTo(observers, redirectStandardIO=False, discardBuffer=True)


def _log_twisted_error(event: dict[str, Any]) -> None:
    # Below this level, every dropped connection would write a line.
    if event["log_level"] >= LogLevel.error:
        STDLibLogObserver("twisted")(event)
