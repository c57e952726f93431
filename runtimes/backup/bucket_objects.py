"""Copying a bucket's objects into an archive, and back into an empty prefix."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from runtimes.backup import UNFINISHED_RESTORE
from runtimes.backup.archive import OBJECTS
from runtimes.backup.inventory import Item
from runtimes.backup.reader import Reader
from runtimes.backup.writer import Writer
from runtimes.base.sizes import MIB
from runtimes.base.tools import SetupError
from runtimes.bucket import objects
from runtimes.protocol.bucket import Bucket

RANGE_BYTES = 16 * MIB
LISTS_AT_ONCE, LISTS_AHEAD = 16, 256
MAX_MARK_BYTES = 4096

# It is told why an item cannot be had whole, and may raise.
OnLack = Callable[[str], None]


def listed(bucket: Bucket, items: Iterable[Item], on_lack: OnLack) -> Iterator[tuple[Item, dict[str, int]]]:
    """Each that the bucket has at its full size, with its objects' sizes."""

    def sizes_of(item: Item) -> dict[str, int]:
        return dict(objects.listing(bucket, item.name))

    waiting = iter(items)
    with ThreadPoolExecutor(LISTS_AT_ONCE) as threads:
        while batch := list(islice(waiting, LISTS_AHEAD)):
            for item, sizes in zip(batch, threads.map(sizes_of, batch), strict=True):
                if not sizes:
                    on_lack(f"{item.name} is not in the bucket.")
                elif (found := sum(sizes.values())) < item.size:
                    on_lack(f"{item.name} has only {found} of its {item.size} bytes in the bucket.")
                else:
                    yield item, sizes


def add(writer: Writer, bucket: Bucket, items: Iterable[Item], on_lack: OnLack) -> int:
    """Returns the number of objects."""
    count = 0
    for item, sizes in listed(bucket, items, on_lack):
        for name, size in sizes.items():
            digest = hashlib.sha256()
            writer.add_stream(f"{OBJECTS}/{name}", size, _chunks(bucket, name, size, digest.update))
            if item.is_blob and not name.endswith(digest.hexdigest()):
                on_lack(f"{name} does not match its digest in the bucket.")
            count += 1
    return count


def _chunks(bucket: Bucket, name: str, size: int, observe: Callable[[bytes], None]) -> Iterator[bytes]:
    for chunk in map(partial(objects.read, bucket, name, RANGE_BYTES), range(0, size, RANGE_BYTES)):
        observe(chunk)
        yield chunk


def require_empty(bucket: Bucket, mark: list[str]) -> None:
    """Or it has only what an interrupted restore with the same `mark` had sent."""
    if next(objects.listing(bucket, UNFINISHED_RESTORE), None):
        if objects.read(bucket, UNFINISHED_RESTORE, MAX_MARK_BYTES) == json.dumps(mark).encode():
            return
    elif not next(objects.listing(bucket, ""), None):
        return
    raise SetupError(
        "The prefix of STOCKADE_STORAGE_URL has objects, and two installations would erase each other's. "
        "Name an empty one."
    )


def send(reader: Reader, bucket: Bucket, mark: list[str]) -> None:
    """The mark stays until `finish`."""
    objects.write(bucket, UNFINISHED_RESTORE, json.dumps(mark).encode())
    for name, content in reader.objects():
        objects.upload(bucket, name, content)


def finish(bucket: Bucket) -> None:
    objects.delete(bucket, UNFINISHED_RESTORE)
