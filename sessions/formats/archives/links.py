"""Symbolic links, which may be unpacked only if they stay within their tree."""

import unicodedata
from collections.abc import Iterator, Mapping

from sessions.formats.archives.entries import BadArchive, Entry, Limits, decode_name, is_utf8, quoted

# Of all paths and targets together. It bounds the check, for which every other writer may have to wait.
MAX_CHARACTERS = 4_000_000


def target_of(entry: Entry, chunks: Iterator[bytes], limits: Limits, name_encoding: str | None) -> str:
    """Spelt as names are, or it would miss the file that it means. A zip has it as the entry's content."""
    raw = entry.link_target.encode(errors="surrogateescape")
    while len(raw) <= limits.path_bytes and (chunk := next(chunks, None)) is not None:
        raw += chunk
    text = decode_name(raw[: limits.path_bytes + 1], None if is_utf8(raw) else name_encoding)
    target = unicodedata.normalize("NFC", text).replace("\\", "/")
    if max(len(raw), len(target.encode(errors="replace"))) > limits.path_bytes:
        raise BadArchive(
            f"is a link to a path of more than {limits.path_bytes:,} bytes. Shorten it.", entry.name
        )
    if not target or "\0" in target:
        raise BadArchive("is a link to no valid path. Leave it out.", entry.name)
    if target.encode(errors="replace").decode() != target:
        raise BadArchive(
            f"is a link to a name that is not {name_encoding or 'UTF-8'}. Set name_encoding.", entry.name
        )
    return target


def require_inside(links: Mapping[str, str], advice: str) -> dict[str, str]:
    """`links` has the target of each by its path. Returns the path that each leads to in the end."""
    if not links:
        return {}
    if sum(len(path) + len(target) for path, target in links.items()) > MAX_CHARACTERS:
        problem = f"is one of too many links, which have over {MAX_CHARACTERS:,} characters in all."
        raise BadArchive(f"{problem} Leave some out.", next(iter(links)))
    # Not at the top: it loads the whole client, which most processes never need.
    from stockade.links import destinations

    inside = {}
    for path, destination in destinations(links).items():
        if destination is None:
            problem = f"is a symbolic link to {quoted(links[path])}, which leads outside or in a circle."
            raise BadArchive(f"{problem} {advice}", path)
        inside[path] = destination
    return inside
