"""Finding, among the host's apt sources, those of its own distribution."""

import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from runtimes.base.mirror_urls import Mirror, numbered
from runtimes.base.tools import SetupError, find_tool, run_tool, without_credentials

APT_FOLDER = Path("/etc/apt")
ONE_LINE = re.compile(r"deb\s+(?:\[(?P<options>[^\]]*)\]\s*)?(?P<uri>\S+)\s+(?P<suite>\S+)(?P<components>.*)")
DEBIAN_ALIASES = ("oldoldstable", "oldstable", "stable", "testing", "unstable", "sid")
POCKETS = ("", "-updates", "-security")


@dataclass(frozen=True)
class Source:
    uri: str
    suite: str
    components: tuple[str, ...]
    signed_by: str = ""
    architectures: tuple[str, ...] = ()

    def line(self) -> str:
        options = f"[signed-by={self.signed_by}] " if self.signed_by else ""
        return f"deb {options}{self.uri} {self.suite} {' '.join(self.components)}"

    @property
    def address(self) -> str:
        return without_credentials(self.uri).rstrip("/")


@dataclass(frozen=True)
class Distribution:
    family: str
    codename: str

    @classmethod
    def from_os_release(cls, release: Mapping[str, str]) -> "Distribution":
        relatives = [release.get("ID", ""), *release.get("ID_LIKE", "").split()]
        for family in ("ubuntu", "debian"):
            codename = release.get(f"{family.upper()}_CODENAME") or release.get("VERSION_CODENAME")
            if family in relatives and codename:
                return cls(family, codename)
        raise SetupError(
            f"Images are built from Debian's or Ubuntu's packages, and this host runs "
            f"{release.get('PRETTY_NAME', 'something else')}. Run Stockade on one of those, or copy a "
            "store from one and point STOCKADE_IMAGES at it."
        )

    @classmethod
    def of_host(cls) -> "Distribution":
        try:
            return cls.from_os_release(platform.freedesktop_os_release())
        except OSError:
            return cls.from_os_release({})

    @property
    def keyring(self) -> str:
        return f"/usr/share/keyrings/{self.family}-archive-keyring.gpg"

    @property
    def components(self) -> tuple[str, ...]:
        # Ubuntu keeps pip and venv in universe.
        return ("main", "universe") if self.family == "ubuntu" else ("main",)

    @property
    def releases(self) -> tuple[str, ...]:
        return (self.codename, *DEBIAN_ALIASES) if self.family == "debian" else (self.codename,)


def parse_one_line(text: str) -> Iterator[Source]:
    for line in text.splitlines():
        if match := ONE_LINE.fullmatch(line.partition("#")[0].strip()):
            options = dict(option.partition("=")[::2] for option in (match["options"] or "").split())
            yield Source(
                uri=match["uri"],
                suite=match["suite"],
                components=tuple(match["components"].split()),
                signed_by=options.get("signed-by", ""),
                architectures=tuple(options.get("arch", "").replace(",", " ").split()),
            )


def parse_deb822(text: str) -> Iterator[Source]:
    uncommented = "\n".join(line for line in text.splitlines() if not line.startswith("#"))
    for stanza in re.split(r"\n\s*\n", uncommented):
        pairs = (line.partition(":") for line in re.sub(r"\n[ \t]+", " ", stanza).splitlines())
        fields = {name.strip().lower(): value.split() for name, _, value in pairs}
        disabled = "".join(fields.get("enabled", [])).lower() in ("no", "false", "off", "0")
        if disabled or "deb" not in fields.get("types", []):
            continue
        for uri in fields.get("uris", []):
            for suite in fields.get("suites", []):
                yield Source(
                    uri=uri,
                    suite=suite,
                    components=tuple(fields.get("components", [])),
                    signed_by=",".join(fields.get("signed-by", [])),
                    architectures=tuple(fields.get("architectures", [])),
                )


def read_sources(apt_folder: Path) -> list[Source]:
    parsers = {".list": parse_one_line, ".sources": parse_deb822}
    files = [apt_folder / "sources.list", *sorted(apt_folder.glob("sources.list.d/*"))]
    return [
        source
        for file in files
        if file.suffix in parsers and file.is_file()
        for source in parsers[file.suffix](file.read_text(errors="replace"))
    ]


def own_sources(
    sources: Sequence[Source], distribution: Distribution, architecture: str, origins: Mapping[str, str]
) -> list[Source]:
    """The distribution's release, first, and its updates. `origins` maps addresses to their publishers."""
    suites = [release + pocket for release in distribution.releases for pocket in POCKETS]
    chosen: dict[tuple[str, str], Source] = {}
    for source in sources:
        if source.suite not in suites or "main" not in source.components or source.uri.startswith("cdrom:"):
            continue
        if source.architectures and architecture not in source.architectures:
            continue
        # Vendors name their suites after the distribution's, so only the publisher or the key tells.
        if origin := origins.get(source.address):
            is_own = origin.lower().startswith(distribution.family)
        else:
            is_own = not source.signed_by or f"/{distribution.family}-archive-" in source.signed_by
        if is_own:
            keyring = source.signed_by if source.signed_by.startswith("/") else distribution.keyring
            own = Source(source.uri, source.suite, distribution.components, keyring)
            chosen.setdefault((source.address, source.suite), own)
    ordered = sorted(chosen.values(), key=lambda source: suites.index(source.suite))
    release = next((source.suite for source in ordered if source.suite in distribution.releases), None)
    if release is None:
        raise SetupError(
            f"No apt source in {APT_FOLDER} offers {distribution.family.title()} {distribution.codename} "
            "with the component main. Add your distribution's mirror there."
        )
    # A host that also pins a few packages from a later release must not get an image made of that one.
    of_release = [
        source for source in ordered if source.suite.partition("-")[0] in (release, distribution.codename)
    ]
    return sorted(of_release, key=lambda source: source.suite != release)


def host_sources() -> list[Source]:
    distribution = Distribution.of_host()
    architecture = run_tool(["dpkg", "--print-architecture"], purpose="find the host's architecture")
    return own_sources(read_sources(APT_FOLDER), distribution, architecture.strip(), _known_origins())


def _known_origins() -> dict[str, str]:
    """Who publishes each repository, as far as the host's last `apt-get update` saw."""
    if find_tool("apt-get") is None:
        return {}
    listing = run_tool(
        ["apt-get", "indextargets", "--format", "$(REPO_URI)\t$(ORIGIN)"], purpose="read apt's sources"
    )
    rows = (line.partition("\t") for line in listing.splitlines())
    return {uri.rstrip("/"): origin for uri, _, origin in rows if origin and not origin.startswith("$(")}


def _web_sources(sources: Sequence[Source]) -> list[Source]:
    found = (replace(each, uri=each.uri.rstrip("/")) for each in map(_with_first_mirror, sources))
    return [source for source in found if source.uri.startswith(("http://", "https://"))]


def mirrors_of(sources: Sequence[Source]) -> list[Mirror]:
    return numbered("apt", (source.uri for source in _web_sources(sources)))


def for_guests(sources: Sequence[Source], distribution: Distribution) -> list[Source]:
    """The sources as a sandbox may see them: no password or token, and no file of the host."""
    shown = {mirror.url: mirror.guest_url for mirror in mirrors_of(sources)}
    return [
        replace(each, uri=shown[each.uri], signed_by=distribution.keyring) for each in _web_sources(sources)
    ]


@contextmanager
def errors_without_tokens(sources: Sequence[Source]) -> Iterator[None]:
    """apt's errors repeat the URL, and go into logs."""
    try:
        yield
    except SetupError as error:
        text = str(error)
        for mirror in mirrors_of(sources):
            text = text.replace(without_credentials(mirror.url), mirror.guest_url)
            for placeholder, secret in mirror.secrets.items():
                # apt also names its list files after the URL, with underscores for slashes.
                text = re.sub(rf"(?<=[/_=]){re.escape(secret)}(?![A-Za-z0-9])", placeholder, text)
        raise SetupError(text) from None


def _with_first_mirror(source: Source) -> Source:
    """Cloud images name a local file that lists the mirrors."""
    mirror_list = Path("/" + source.uri.removeprefix("mirror+file:").lstrip("/"))
    if source.uri.startswith("mirror+file:") and mirror_list.is_file():
        first = re.search(r"^https?://\S+", mirror_list.read_text(), re.MULTILINE)
        return replace(source, uri=first[0]) if first else source
    return source
