import pytest

from runtimes.base.tools import SetupError
from runtimes.images.apt_sources import (
    Distribution,
    Source,
    for_guests,
    own_sources,
    parse_deb822,
    parse_one_line,
    read_sources,
)

BOOKWORM = Distribution("debian", "bookworm")
MIRROR = "http://mirror.example.com/debian"


def chosen(text, distribution=BOOKWORM, origins=None):
    sources = own_sources(list(parse_one_line(text)), distribution, "amd64", origins or {})
    return [(source.uri, source.suite) for source in sources]


def test_one_line_form():
    text = f"""
        # deb {MIRROR} sid main
        deb-src {MIRROR} bookworm main
        deb [ arch=amd64,i386 signed-by=/keys/a.gpg ] {MIRROR} bookworm main contrib  # note
    """
    assert list(parse_one_line(text)) == [
        Source(MIRROR, "bookworm", ("main", "contrib"), "/keys/a.gpg", ("amd64", "i386"))
    ]


def test_deb822_form():
    text = (
        f"Types: deb deb-src\n# URIs: http://old.example.com\nuris: {MIRROR}\n"
        "Suites: bookworm\n bookworm-updates\nComponents: main\nSigned-By: /keys/a.gpg\n\n"
        f"Types: deb\nURIs: {MIRROR}\nSuites: sid\nComponents: main\nEnabled: no\n\n"
        f"Types: deb-src\nURIs: {MIRROR}\nSuites: trixie\nComponents: main\n"
    )
    assert list(parse_deb822(text)) == [
        Source(MIRROR, suite, ("main",), "/keys/a.gpg") for suite in ("bookworm", "bookworm-updates")
    ]


def test_only_the_files_that_apt_reads_count(tmp_path):
    (tmp_path / "sources.list.d").mkdir()
    (tmp_path / "sources.list").write_text(f"deb {MIRROR} a main")
    (tmp_path / "sources.list.d/b.sources").write_text(f"Types: deb\nURIs: {MIRROR}\nSuites: b")
    (tmp_path / "sources.list.d/c.list.save").write_text(f"deb {MIRROR} c main")
    assert [source.suite for source in read_sources(tmp_path)] == ["a", "b"]


@pytest.mark.parametrize(
    "other",
    [
        "deb [signed-by=/usr/share/keyrings/vendor.gpg] https://vendor.example.com bookworm main",
        "deb https://known-vendor.example.com/ bookworm main",
        "deb https://vendor.example.com bookworm stable",
        "deb https://vendor.example.com bookworm-vendor main",
        "deb [arch=arm64] https://ports.example.com bookworm main",
        "deb cdrom:[Debian]/ bookworm main",
        f"deb {MIRROR} bookworm-backports main",
        f"deb {MIRROR} unstable main",
        f"deb {MIRROR}/ bookworm main",
    ],
)
def test_all_but_the_release_and_its_updates_is_skipped(other):
    text = f"deb {MIRROR} bookworm-security main\ndeb {MIRROR} bookworm main\n{other}"
    assert chosen(text, origins={"https://known-vendor.example.com": "Vendor"}) == [
        (MIRROR, "bookworm"),
        (MIRROR, "bookworm-security"),
    ]


def test_a_mirror_signed_with_its_own_key_counts_if_debian_publishes_it():
    text = f"deb [signed-by=/keys/company.gpg] {MIRROR} stable main"
    assert chosen(text, origins={MIRROR: "Debian"}) == [(MIRROR, "stable")]


def test_ubuntu_and_its_relatives_get_universe():
    release = {"ID": "mint", "ID_LIKE": "ubuntu debian", "VERSION_CODENAME": "x", "UBUNTU_CODENAME": "noble"}
    sources = list(parse_one_line(f"deb {MIRROR} noble main restricted"))
    (source,) = own_sources(sources, Distribution.from_os_release(release), "amd64", {})
    keyring = "/usr/share/keyrings/ubuntu-archive-keyring.gpg"
    assert source.line() == f"deb [signed-by={keyring}] {MIRROR} noble main universe"


def test_a_host_without_usable_sources_is_told_what_to_do():
    with pytest.raises(SetupError, match="Add your distribution's mirror"):
        chosen(f"deb {MIRROR} bookworm-security main")
    with pytest.raises(SetupError, match="this host runs Fedora"):
        Distribution.from_os_release({"ID": "fedora", "PRETTY_NAME": "Fedora"})


def test_guests_see_no_password_and_no_host_file(tmp_path):
    (tmp_path / "mirrors").write_text("# nearest first\nhttps://me:pw@near.example.com/debian\tpriority:1\n")
    uris = ["https://me:p@ss@mirror.example.com/debian", f"mirror+file://{tmp_path}/mirrors", "file:/srv/apt"]
    sources = for_guests([Source(uri, "bookworm", ("main",), "/keys/a.gpg") for uri in uris], BOOKWORM)
    assert [(source.uri, source.signed_by) for source in sources] == [
        ("https://mirror.example.com/debian", BOOKWORM.keyring),
        ("https://near.example.com/debian", BOOKWORM.keyring),
    ]
