"""Links that stay within their tree, judged against what the kernel makes of them."""

import errno
import os
import random
import stat

import pytest

from sessions.formats.archives.entries import BadArchive
from stockade.links import destinations
from tests.content.support import link, tar_of, unpack, zip_entry, zip_of

NAMES = ["a", "b", "c"]


def random_links(chance):
    links = {}
    for _ in range(chance.randint(1, 5)):
        path = "/".join(chance.choices(NAMES, k=chance.randint(1, 3)))
        parts = chance.choices([*NAMES, "..", "..", ".", ""], k=chance.randint(1, 4))
        if not any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") for other in links):
            links[path] = "/".join(parts) or "."
    return links


def where_the_kernel_goes(top, path, links):
    """None if it loops or gets outside. Each folder that the way lacks is made."""
    for _ in range(100):
        try:
            descriptor = os.open(top / path, os.O_PATH)
        except OSError as error:
            if error.errno == errno.ELOOP:
                return None
            # The first name that is missing.
            with pytest.raises(FileNotFoundError) as missing:
                os.path.realpath(top / path, strict=True)
            if not missing.value.filename.startswith(f"{top}/"):
                return None
            os.mkdir(missing.value.filename)
            continue
        reached = os.readlink(f"/proc/self/fd/{descriptor}")
        os.close(descriptor)
        return reached[len(f"{top}/") :] if f"{reached}/".startswith(f"{top}/") else None
    pytest.fail(f"{path} of {links} never resolved.")


def test_a_link_leads_where_the_kernel_takes_it(tmp_path):
    chance, verdicts = random.Random(15), []
    for number in range(600):
        # No target can spell the tree's own name, so one that leaves cannot come back.
        top, links = tmp_path / f"tree{number}", random_links(chance)
        for path, target in links.items():
            (top / path).parent.mkdir(parents=True, exist_ok=True)
            # An absolute target is outside wherever it points, so this one points into the test's folder.
            (top / path).symlink_to(f"{tmp_path}{target}" if target.startswith("/") else target)
        expected = {path: where_the_kernel_goes(top, path, links) for path in links}
        assert destinations(links) == expected, links
        verdicts.append(None not in expected.values())
        archive = tar_of({link(path, target): b"" for path, target in links.items()})
        if verdicts[-1]:
            assert unpack(archive) == {path: target.encode() for path, target in links.items()}
        else:
            with pytest.raises(BadArchive, match="is a symbolic link to"):
                unpack(archive)
    assert 100 < sum(verdicts) < 500


def test_a_chain_ends_where_the_kernel_gives_up(tmp_path):
    links = {f"{number}": f"{number + 1}" for number in range(60)}
    for path, target in links.items():
        (tmp_path / path).symlink_to(target)
    assert destinations(links) == {path: where_the_kernel_goes(tmp_path, path, links) for path in links}
    assert destinations({f"{number}": f"{number + 1}/../{number + 1}" for number in range(5000)})["0"] is None


@pytest.mark.parametrize(
    ("links", "reason"),
    [
        ({"x": "/etc"}, "leads out"),
        ({"x": "../.."}, "leads out"),
        ({"x": "..\\y"}, "leads out"),
        ({"d/up": "..", "x": "d/up/.."}, "leads out"),
        ({"x": "y", "y": "z", "z": ".."}, "leads out"),
        ({"x": "y", "y": "x"}, "in a circle"),
        ({"x": ""}, "no valid path"),
        ({"x": "a" * 1025}, "more than 1,024 bytes"),
        (dict.fromkeys(map(str, range(4000)), "a/" * 500), "too many links"),
        ({"x": "\udce9"}, "not UTF-8"),
        ({"d": "e", "d/x": "y"}, "a file or a link"),
        ({"in": "e"}, "both a file and a folder"),
        ({"in/./file": "e"}, "twice"),
    ],
)
def test_a_bad_link_is_refused_in_either_format(links, reason):
    as_zip = {
        zip_entry(path, stat.S_IFLNK | 0o777): target.encode(errors="surrogateescape")
        for path, target in links.items()
    }
    as_tar = {link(path, target): b"" for path, target in links.items()}
    for archive in (zip_of({"in/file": b""} | as_zip), tar_of({"in/file": b""} | as_tar)):
        with pytest.raises(BadArchive, match=reason):
            unpack(archive)


def test_a_target_is_spelt_as_the_name_that_it_means():
    assert unpack(tar_of({"e\u0301": b"1", link("x", "e\u0301"): b""})) == {"é": b"1", "x": "é".encode()}
    with pytest.raises(BadArchive, match="a file or a link"):
        unpack(tar_of({link("e\u0301", "d"): b"", "é/file": b""}))
