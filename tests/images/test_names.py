"""Nodes that disagree about a name settle on one answer."""

import random

import pytest
from msgspec import structs

from runtimes.images import names
from runtimes.images.digest_store import write_manifest
from runtimes.images.image_store import ImageStore
from runtimes.protocol.shared import NamedImage


def hold(store, named):
    store.entries.entry(named.digest).mkdir(parents=True, exist_ok=True)
    write_manifest(store.entries.entry(named.digest) / "manifest.json", name=named.name, size_bytes=1)


def default(number, *, source="", recipe=3, chosen_at=0):
    return NamedImage("default", f"sha256:{number:064x}", 1, source, recipe, chosen_at)


@pytest.mark.parametrize(
    ("proposed", "present", "wins"),
    [
        (default(2), default(1), False),
        (default(2, recipe=4), default(1), True),
        (default(2, recipe=4), default(1, chosen_at=5), True),
        (default(2, recipe=4), default(1, source="docker://example.com/own"), False),
        (default(2, recipe=2), default(1), False),
        (default(2, source="docker://example.com/own", chosen_at=6), default(1, recipe=4, chosen_at=5), True),
        (default(2, source="docker://example.com/own", chosen_at=4), default(1, chosen_at=5), False),
    ],
)
def test_a_later_command_or_a_later_recipe_wins(proposed, present, wins):
    assert names.supersedes(proposed, present) == wins


@pytest.mark.parametrize("seed", range(8))
def test_nodes_never_take_a_name_from_each_other_for_ever(tmp_path, seed):
    rng, stores = random.Random(seed), [ImageStore(tmp_path / str(number)) for number in range(3)]
    for number, store in enumerate(stores):
        source = rng.choice(["", "", "packages: jq"])
        own = default(number, source=source, recipe=rng.randrange(3), chosen_at=rng.randrange(3))
        hold(store, own), store.write_name(own)
    settled, changes = [], 0
    for _ in range(6):
        for store in rng.sample(stores, 3):
            for proposed in names.exchange(store, settled):
                latest = max(each.chosen_at for each in (proposed, *settled))
                settled, changes = [structs.replace(proposed, chosen_at=latest)], changes + 1
                for fetching in stores:
                    hold(fetching, proposed)
    assert changes <= 5
    assert [store.names() for store in stores] == [settled] * 3
