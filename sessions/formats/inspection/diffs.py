"""Compares two versions of a text file, within limits on work and on length."""

import difflib
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from runtimes.base.sizes import MIB
from sessions.formats.encoding import chosen_encoding
from sessions.formats.inspection import media
from sessions.formats.inspection.text import (
    encoding_note,
    escaped,
    line_end,
    pluralize,
    read_at,
    with_newlines,
)

MAX_BYTES = 4 * MIB
MAX_LINES = 200_000
MAX_COMPARISONS = 1_500_000
MAX_SHOWN_LINES = 2000
MAX_LINE_CHARACTERS = 1000
CONTEXT_LINES = 3

Line = tuple[str, str, int | None, int | None]


class _Matcher(difflib.SequenceMatcher[str]):
    """Finds no more matches once its work is spent, which leaves a diff that is longer but still true."""

    b2j: dict[str, list[int]]

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        self._old = old
        self.work_left = MAX_COMPARISONS

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if self.work_left >= 0:
            self.work_left -= sum(2 + len(self.b2j.get(line, ())) for line in self._old[alo:ahi])
        if self.work_left < 0:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def diff(
    old: IO[bytes], old_size: int, new: IO[bytes], new_size: int, *, codec: str | None = None
) -> dict[str, Any]:
    """The changed lines with their context. The notes name every difference that the lines do not show."""
    if max(old_size, new_size) > MAX_BYTES:
        return _only_notes(f"Files over {MAX_BYTES // MIB} MiB are not compared.")
    old_data, new_data = read_at(old, 0, old_size), read_at(new, 0, new_size)
    if old_data == new_data:
        return _only_notes("The two versions are identical.")
    old_encoding, new_encoding = media.identify(old_data)[1], media.identify(new_data)[1]
    if codec:
        # A file that was plainly UTF-8 before is not garbled by the choice for its new version.
        if old_encoding == new_encoding or not (old_encoding and old_encoding.is_evident):
            old_encoding = chosen_encoding(codec, old_data)
        new_encoding = chosen_encoding(codec, new_data)
    if not old_encoding or not new_encoding:
        return _only_notes("The versions differ, but they are not both text, so they are not compared.")
    old_text = old_encoding.decode_start(old_data, whole=True)
    new_text = new_encoding.decode_start(new_data, whole=True)
    before, after = _split(old_text), _split(new_text)
    if max(len(before), len(after)) > MAX_LINES:
        return _only_notes(f"Files of over {MAX_LINES:,} lines are not compared.")

    notes = [encoding_note(new_encoding, chosen=bool(codec))]
    if old_encoding != new_encoding:
        notes.append(f"The encoding changed from {old_encoding.name} to {new_encoding.name}.")
    old_ends, new_ends = _line_ends(old_text), _line_ends(new_text)
    if old_ends and new_ends and old_ends != new_ends:
        notes.append(f"The line ends changed from {old_ends} to {new_ends}.")
    if before and after and old_text.endswith(("\r", "\n")) != new_text.endswith(("\r", "\n")):
        notes.append("Only one of the versions has a line end after its last line.")
    if before == after:
        return _only_notes("The text is the same: only line ends or encoding differ.", *notes)

    lines = list(islice(_lines(before, after, notes), MAX_SHOWN_LINES + 1))
    if len(lines) > MAX_SHOWN_LINES:
        del lines[MAX_SHOWN_LINES:]
        notes.append(
            f"The diff stops after {MAX_SHOWN_LINES:,} lines. There are changes that it does not show."
        )
    if cut := sum(len(line[1]) > MAX_LINE_CHARACTERS for line in lines):
        notes.append(
            f"The diff cuts {pluralize(cut, 'line')} at {MAX_LINE_CHARACTERS:,} characters, "
            "and a change may lie past the cut."
        )
    return {
        "lines": [
            {
                "kind": kind,
                "text": escaped(text[:MAX_LINE_CHARACTERS]) + "…" * (len(text) > MAX_LINE_CHARACTERS),
                "old_line": old_line,
                "new_line": new_line,
            }
            for kind, text, old_line, new_line in lines
        ],
        "notes": notes,
    }


def _only_notes(*notes: str) -> dict[str, Any]:
    return {"lines": [], "notes": list(notes)}


def _split(text: str) -> list[str]:
    lines = with_newlines(text, line_end(text)).split("\n", MAX_LINES + 1)
    return lines if lines[-1] else lines[:-1]


def _line_ends(text: str) -> str:
    pairs = text.count("\r\n")
    counts = {"CRLF": pairs, "LF": text.count("\n") - pairs, "CR": text.count("\r") - pairs}
    return " and ".join(name for name, count in counts.items() if count)


def _common_prefix_length(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(old), len(new)))


def _lines(old: list[str], new: list[str], notes: list[str]) -> Iterator[Line]:
    head = _common_prefix_length(old, new)
    tail = _common_prefix_length(old[head:][::-1], new[head:][::-1])
    matcher = _Matcher(old[head : len(old) - tail], new[head : len(new) - tail])
    middle = [(head + a, head + b, size) for a, b, size in matcher.get_matching_blocks() if size]
    if matcher.work_left < 0:
        notes.append("The versions took too long to match up, so some unchanged lines are shown as changed.")
    blocks = [(0, 0, head), *middle, (len(old) - tail, len(new) - tail, tail)]
    old_at = new_at = 0
    for index, (a, b, size) in enumerate(blocks):
        yield from (("removed", old[i], i + 1, None) for i in range(old_at, a))
        yield from (("added", new[i], None, i + 1) for i in range(new_at, b))
        lead = min(CONTEXT_LINES, size) if index else 0
        trail = max(size - CONTEXT_LINES, lead) if index < len(blocks) - 1 else size
        yield from (("same", old[a + i], a + i + 1, b + i + 1) for i in range(lead))
        if trail > lead:
            yield "gap", pluralize(trail - lead, "unchanged line"), None, None
        yield from (("same", old[a + i], a + i + 1, b + i + 1) for i in range(trail, size))
        old_at, new_at = a + size, b + size
