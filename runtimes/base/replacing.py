"""Replacing exact text in bytes, where LF and CRLF are the same line ending."""

LF, CRLF = b"\n", b"\r\n"


def with_lf(data: bytes) -> bytes:
    return data.replace(CRLF, LF)


def count_matches(data: bytes, old: bytes) -> tuple[int, bool]:
    """How many can be replaced, and whether there is any other than the first, even one that overlaps it."""
    data, old = with_lf(data), with_lf(old)
    return data.count(old), data.find(old, data.find(old) + 1) >= 0


def line_of_match(data: bytes, old: bytes) -> int:
    data = with_lf(data)
    return data.count(LF, 0, data.find(with_lf(old))) + 1


def replace(data: bytes, old: bytes, new: bytes) -> bytes:
    """Every byte outside the matches stays. New lines end as the line does on which their match begins."""
    old, new = with_lf(old), with_lf(new)
    new_with_crlf = new.replace(LF, CRLF)
    pieces, at, line_end, last_line_end = [], 0, -1, data.rfind(LF)
    for kept in with_lf(data).split(old)[:-1]:
        start = _advance(data, at, len(kept))
        if line_end < min(start, last_line_end):
            line_end = data.find(LF, min(start, last_line_end))
        pieces += [data[at:start], new_with_crlf if line_end > 0 and data[line_end - 1] == CRLF[0] else new]
        at = _advance(data, start, len(old))
    return b"".join([*pieces, data[at:]])


def _advance(data: bytes, at: int, length: int) -> int:
    """The offset that is `length` further on, with each CRLF counted as one byte."""
    while length:
        at, length = at + length, data.count(CRLF, at, at + length + 1)
    return at
