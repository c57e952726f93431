"""Keeps an execution's records apart from its stderr. Old agents have no third lane, so the two share one.

Each byte goes to exactly one of two logs, so their totals add up to the lane's offset, and a restarted node
goes on with no other state.
"""

import re
from collections.abc import Iterator

from runtimes.channel.flow import ERRORS
from runtimes.node.output import OutputLog

# Logs that are no lane of the channel. Their numbers are in the names of stored files.
RECORDS, RENDERED = 3, 4
# Each is a write of its own, so a guest that alternates between the two could hold up the node.
MAX_SWITCHES = 1000

_RUN = re.compile(rb"(?:\x1e[^\n]*+\n?)++|[^\x1e]++")


class Splitter:
    def __init__(self, logs: dict[int, OutputLog]) -> None:
        self._errors, self._records = logs[ERRORS], logs[RECORDS]
        self._switches = 0

    def split(self, data: bytes) -> Iterator[tuple[OutputLog, bytes]]:
        start, records = 0, self._records
        if records.total and records.read(records.total - 1, 1) != b"\n":
            start = data.find(b"\n") + 1 or len(data)
            yield records, data[:start]
        for index, run in enumerate(_RUN.finditer(data, start)):
            self._switches += bool(index)
            if self._switches > MAX_SWITCHES:
                yield records, data[run.start() :]
                return
            yield records if run[0].startswith(b"\x1e") else self._errors, run[0]
