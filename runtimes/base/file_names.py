"""Paths in a sandbox, which may hold any byte. In a `str`, those that are not UTF-8 are lone surrogates."""

from urllib.parse import quote


def to_bytes(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def from_bytes(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def readable(path: str) -> str:
    r"""For people and for JSON. It names no file exactly, since `\xff` may also be four characters."""
    return to_bytes(path).decode(errors="backslashreplace")


def encoded(path: str) -> str:
    """Its exact bytes, for a URL's query."""
    return quote(to_bytes(path))
