"""Reads a terminal's segments as an asciicast v2."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from runtimes.terminal.segments import SIZE, Kind, Segment, UnreadableTerminal, segment_numbers

MAX_CHUNK_BYTES = 256 * 1024
IDLE_TIME_LIMIT_SECONDS = 2

_Event = tuple[int, str, str]


def read_recording(folder: Path) -> Iterator[bytes]:
    """Yield the recording in bounded chunks. The terminal may be written, and trimmed, meanwhile."""
    pending = bytearray()
    for line in _lines(folder):
        pending += line.encode() + b"\n"
        while len(pending) >= MAX_CHUNK_BYTES:
            yield bytes(pending[:MAX_CHUNK_BYTES])
            del pending[:MAX_CHUNK_BYTES]
    if pending:
        yield bytes(pending)


def _lines(folder: Path) -> Iterator[str]:
    segments = _segments(folder)
    # Every listed segment can be trimmed away before the first is opened; a second listing finds the new.
    first = next(segments, None) or next(segments := _segments(folder), None)
    if not first:
        raise UnreadableTerminal(f"{folder} holds no recording that this version can read.")
    start_ms = latest_ms = first.checkpoint.at_ms
    yield json.dumps(
        {
            "version": 2,
            "width": first.header.cols,
            "height": first.header.rows,
            "timestamp": start_ms // 1000,
            "idle_time_limit": IDLE_TIME_LIMIT_SECONDS,
            "env": {"TERM": "xterm-256color"},
        }
    )
    for at_ms, code, data in _events(chain([first], segments)):
        latest_ms = max(latest_ms, at_ms)  # The host's clock can step back.
        yield json.dumps([(latest_ms - start_ms) / 1000, code, data])


def _segments(folder: Path) -> Iterator[Segment]:
    for number in segment_numbers(folder):
        try:
            yield Segment(folder, number)
        except (FileNotFoundError, UnreadableTerminal):
            continue


def _events(segments: Iterator[Segment]) -> Iterator[_Event]:
    previous = None
    for segment in segments:
        header, checkpoint = segment.header, segment.checkpoint
        adjoins = previous and previous.number + 1 == segment.number and previous.read_to_end
        if header.follows_gap or not adjoins:
            if previous:
                yield checkpoint.at_ms, "r", f"{header.cols}x{header.rows}"
            yield checkpoint.at_ms, "o", checkpoint.payload.decode()
        for record in segment.tail():
            if record.kind == Kind.RESIZE:
                yield record.at_ms, "r", "{}x{}".format(*SIZE.unpack(record.payload))
            elif record.payload:
                yield record.at_ms, "o", record.payload.decode()
        previous = segment
