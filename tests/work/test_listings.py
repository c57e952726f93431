"""How often the agent scans a directory that is paged through, and what it keeps."""

import os
import random
from itertools import islice

import pytest

from runtimes.guest import listings


@pytest.fixture
def scans(monkeypatch):
    """The paths that have been scanned."""
    seen, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: seen.append(path) or scandir(path))
    monkeypatch.setattr(listings.guard, "limit_bytes", 2**30)
    monkeypatch.setattr(listings, "_scans", {})
    return seen


def pages(folder, limit):
    after = b""
    while page := list(islice(listings.names_after(bytes(folder), after), limit)):
        after = page[-1]
        yield [name.decode() for name in page]


def fill(folder, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).touch()


def kept_bytes():
    return sum(
        len(name) + listings.NAME_OVERHEAD_BYTES for scan in listings._scans.values() for name in scan.names
    )


def test_paging_takes_one_scan_even_while_the_directory_changes(tmp_path, scans):
    fill(tmp_path, names := [f"{number:04}" for number in range(1000)])
    found = []
    for page in pages(tmp_path, 10):
        found += page
        fill(tmp_path, [f"-{len(found)}"])
    assert (found, len(scans), kept_bytes()) == (names, 1, 0)


@pytest.mark.parametrize("seed", range(10))
def test_listings_that_do_not_fit_have_each_lasting_name_once(tmp_path, scans, monkeypatch, seed):
    monkeypatch.setattr(listings, "MAX_BYTES", 3000)
    chance = random.Random(seed)

    def new_names(count):
        return {chance.randbytes(chance.randint(4, 40)).hex() for _ in range(count)}

    folders = {tmp_path / name: new_names(100) for name in "ab"}
    for folder, names in folders.items():
        fill(folder, names)
    # Each has its pages, the names that have been there since it began, and what it has found.
    running = []
    for _ in range(200):
        folder = chance.choice(list(folders))
        fill(folder, made := new_names(1))
        (folder / (gone := chance.choice(sorted(folders[folder])))).unlink()
        folders[folder] = (folders[folder] | made) - {gone}
        for _, lasting, _ in running:
            lasting.discard(gone)
        if len(running) < 3:
            running.append(chosen := (pages(folder, chance.randint(5, 60)), set(folders[folder]), []))
        else:
            chosen = chance.choice(running)
        listing, lasting, found = chosen
        if page := next(listing, None):
            found += page
        else:
            assert found == sorted(set(found))
            assert lasting <= set(found)
            running.remove(chosen)
        assert kept_bytes() <= 3000


def test_an_abandoned_listing_is_forgotten(tmp_path, scans):
    fill(tmp_path, "abc")
    next(pages(tmp_path, 1))
    listings._expire()
    assert kept_bytes()
    listings._expire()
    assert not kept_bytes()
