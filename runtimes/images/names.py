"""Keeping the names in a node's store in step with the installation's."""

from contextlib import suppress

from runtimes.images import garbage
from runtimes.images.image_store import DEFAULT_NAME, ImageStore
from runtimes.protocol.shared import NamedImage


def supersedes(one: NamedImage, other: NamedImage | None) -> bool:
    """The later command wins, and so does a later release's own default image. A tie changes nothing."""
    if other is None or one.chosen_at > other.chosen_at:
        return True
    return one.name == DEFAULT_NAME and not (one.source or other.source) and one.recipe > other.recipe


def exchange(store: ImageStore, theirs: list[NamedImage]) -> list[NamedImage]:
    """Take the installation's names, and return those of the store that supersede them."""
    if _outdated(store, theirs):
        # An import holds the lock for minutes, and the names will be sent again.
        with suppress(BlockingIOError), store.entries.locked(garbage.refuse_to_wait):
            for named in _outdated(store, theirs):
                store.write_name(named)
    return _proposals(store, theirs)


def _proposals(store: ImageStore, theirs: list[NamedImage]) -> list[NamedImage]:
    by_name = {each.name: each for each in theirs}
    return [
        own
        for own in store.names()
        if supersedes(own, by_name.get(own.name)) and (not own.digest or store.by_digest(own.digest))
    ]


def _outdated(store: ImageStore, theirs: list[NamedImage]) -> list[NamedImage]:
    own, proposed = store.names(), {each.name for each in _proposals(store, theirs)}
    return [
        named
        for named in theirs
        if named not in own
        and named.name not in proposed
        # A node needs its default image in order to start.
        and (named.name != DEFAULT_NAME or store.by_digest(named.digest))
    ]
