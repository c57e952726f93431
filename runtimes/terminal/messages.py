"""What the node and an emulator's process send each other.

A request is a pickle of some steps and a question. An answer is untrusted, so it is never a pickle.
"""

import struct
from typing import NamedTuple

from runtimes.terminal.sequences import Query


class Size(NamedTuple):
    cols: int
    rows: int


class Text(NamedTuple):
    """Answered with CURSOR and then the visible rows."""


class Repaint(NamedTuple):
    scrollback_bytes: int


# Filtered output, or a resize. A process's first step is its size.
Step = bytes | Size
Question = Query | Text | Repaint | None

# Before each answer: its length, and the microseconds of CPU that the steps took.
HEADER = struct.Struct("<II")
CURSOR = struct.Struct("<HH")
# The answer to a Query: columns, rows, the cursor's row and column as reported, and whether the mode is set.
STATUS = struct.Struct("<HHHH?")
