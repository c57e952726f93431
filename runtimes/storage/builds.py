"""The runsc binaries. Each is kept, because a snapshot restores only under the build that made it."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runtimes.storage.apt_sources import Distribution, Source, host_sources
from runtimes.storage.private_apt import PrivateApt
from runtimes.storage.shelf import Shelf, read_manifest, write_manifest
from runtimes.storage.tools import Progress, SetupError, find_tool, run_tool

OLDEST_RELEASE = 20240729
RELEASES_WITHOUT_RUNSC = ("buster", "bullseye", "focal", "jammy", "noble")
HOW_TO_INSTALL = (
    f"Install a gVisor release of {OLDEST_RELEASE} or later as /usr/local/bin/runsc, "
    "following gVisor's installation guide, and start again."
)


@dataclass(frozen=True)
class Build:
    digest: str
    version: str
    binary: Path


def release_of(version: str) -> int:
    """The date in a version such as release-20240729.0 or 0.0~20240729.0-4, or 0 if it has none."""
    date = re.search(r"(?<![0-9a-f])20\d{6}(?![0-9a-f])", version)
    return int(date[0]) if date else 0


def newest_usable(versions: Iterable[str]) -> str | None:
    usable = [version for version in versions if release_of(version) >= OLDEST_RELEASE]
    return max(usable, key=release_of, default=None)


def version_of(binary: Path) -> str:
    output = run_tool([binary, "--version"], purpose=f"ask {binary} for its version")
    version = re.search(r"^runsc version (\S+)", output, re.MULTILINE)
    return version[1] if version else "unknown"


def sources_with_runsc(sources: Sequence[Source], distribution: Distribution) -> list[Source]:
    if distribution == Distribution("debian", "bookworm"):
        # Debian 12's own runsc is too old, and every full mirror carries the backports.
        return [replace(sources[0], suite="bookworm-backports")]
    return list(sources)


class BuildStore:
    def __init__(self, root: Path) -> None:
        self._shelf = Shelf(root / "builds")

    def by_digest(self, digest: str) -> Build | None:
        manifest = self._shelf.manifest(digest)
        if manifest is None:
            return None
        return Build(digest, manifest["version"], self._shelf.entry(digest) / "runsc")

    def all(self) -> list[Build]:
        return [build for build in map(self.by_digest, self._shelf.digests()) if build]

    def newest(self) -> Build | None:
        builds = {build.version: build for build in self.all()}
        version = newest_usable(builds)
        return builds[version] if version else None

    def ensure_current(self, progress: Progress) -> Build:
        """The build for new sandboxes: the one on PATH, else the newest kept, else the distribution's."""
        self._shelf.claim()
        with self._shelf.locked(progress):
            build = self._from_path(progress) or self.newest() or self._from_packages(progress)
            self._shelf.touch(build.digest)
        return build

    def _from_path(self, progress: Progress) -> Build | None:
        binary = find_tool("runsc")
        if binary is None:
            return None
        status = binary.stat()
        identity = [str(binary.resolve()), status.st_ino, status.st_size, status.st_ctime_ns]
        note = self._shelf.folder / "last-on-path.json"
        seen = read_manifest(note)
        if seen and seen["identity"] == identity and (build := self.by_digest(seen["digest"])):
            return build
        version = version_of(binary)
        if release_of(version) < OLDEST_RELEASE:
            progress(f"Passing over {binary}: its version is {version}; {OLDEST_RELEASE} or later is needed")
            return None
        progress(f"Keeping a copy of {binary} ({version})")
        build = self._keep(binary)
        write_manifest(note, identity=identity, digest=build.digest)
        return build

    def _from_packages(self, progress: Progress) -> Build:
        try:
            sources = sources_with_runsc(host_sources(), Distribution.of_host())
            progress(f"Fetching gVisor (runsc) from {sources[0].suite}")
            with self._shelf.draft() as scratch:
                apt = PrivateApt(scratch, sources)
                version = newest_usable(apt.versions("runsc"))
                if version is None:
                    raise SetupError(f"{sources[0].suite} has no runsc package that is new enough.")
                return self._keep(apt.unpack("runsc", version) / "usr/bin/runsc")
        except SetupError as error:
            raise SetupError(f"There is no usable runsc on PATH. {error}\n{HOW_TO_INSTALL}") from error

    def _keep(self, original: Path) -> Build:
        with self._shelf.draft() as draft:
            binary = draft / "runsc"
            shutil.copyfile(original, binary)
            # gVisor runs its own binary again as `nobody`.
            binary.chmod(0o755)
            with binary.open("rb") as content:
                digest = "sha256:" + hashlib.file_digest(content, "sha256").hexdigest()
            version = version_of(binary)
            if release_of(version) < OLDEST_RELEASE:
                raise SetupError(f"{original} reports the version {version}, which is too old.")
            self._shelf.publish(draft, digest, version=version)
        return Build(digest, version, self._shelf.entry(digest) / "runsc")
