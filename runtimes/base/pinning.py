"""Keeping blobs and images from being erased while a backup's copy of the database may refer to them."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from runtimes.base.layout import Layout


@contextmanager
def _locked(layout: Layout, operation: int) -> Iterator[bool]:
    # The folder itself, which root and its owner can both open whoever comes first.
    descriptor = os.open(layout.data, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, operation)
            taken = True
        except BlockingIOError:
            taken = False
        yield taken
    finally:
        os.close(descriptor)


def blobs_pinned(layout: Layout) -> AbstractContextManager[bool]:
    return _locked(layout, fcntl.LOCK_EX)


def try_lock_for_erasing(layout: Layout) -> AbstractContextManager[bool]:
    """Yields True if blobs may be erased within the block."""
    return _locked(layout, fcntl.LOCK_SH | fcntl.LOCK_NB)
