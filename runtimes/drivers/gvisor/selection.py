"""Selects the build of gVisor for new sandboxes."""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from runtimes.base import cpu_features
from runtimes.base.layout import Layout
from runtimes.base.tools import Progress, SetupError, find_tool
from runtimes.drivers.gvisor import cpu_pinning, download, trial
from runtimes.images.apt_sources import Distribution, Source, host_sources
from runtimes.images.builds import OLDEST_RELEASE, Build, BuildStore, newest_usable
from runtimes.images.digest_store import read_manifest, write_manifest
from runtimes.images.image_store import DEFAULT_NAME, ImageStore
from runtimes.images.private_apt import PrivateApt

RUNSC_SETTING = "STOCKADE_RUNSC"
# gVisor has a release most weeks. With a build that is younger than this, a start needs no network.
RECENT_DAYS = 30
HOW_TO_INSTALL = (
    f"Let this host reach gVisor's releases, or set {download.SETTING} to a mirror of them, or install a "
    f"release of {OLDEST_RELEASE} or later as /usr/local/bin/runsc. Then start again."
)

# A name for messages, and a function that puts the build in the store.
Candidate = tuple[str, Callable[[], Build]]


def named_binary() -> Path | None:
    if not (path := os.environ.get(RUNSC_SETTING, "").strip()):
        return None
    if not (os.path.isabs(path) and os.path.isfile(path)):
        raise SetupError(f"{RUNSC_SETTING} must be the absolute path of a runsc, and {path!r} is not.")
    return Path(path)


def sources_with_runsc(sources: Sequence[Source], distribution: Distribution) -> list[Source]:
    if distribution == Distribution("debian", "bookworm"):
        # Debian 12's own runsc is too old, and every full mirror carries the backports.
        return [replace(sources[0], suite="bookworm-backports")]
    return list(sources)


def fetch_package(folder: Path, progress: Progress) -> Path:
    """Return the distribution's runsc, unpacked under `folder`."""
    sources = sources_with_runsc(host_sources(), Distribution.of_host())
    progress(f"Fetching gVisor (runsc) from {sources[0].suite}")
    apt = PrivateApt(folder, sources)
    if (version := newest_usable(apt.versions("runsc"))) is None:
        raise SetupError(f"{sources[0].suite} has no runsc package that is new enough.")
    return apt.unpack("runsc", version) / "usr/bin/runsc"


class BuildSelector:
    """With `again`, a build is tried even if it has passed on this kernel and image before."""

    def __init__(self, layout: Layout, progress: Progress, *, again: bool = False) -> None:
        self._store, self._builds = layout.images, BuildStore(layout.images)
        self._progress, self._again = progress, again

    def choose(self, *, fetch: bool = True) -> Build:
        """The first build that passes its trial."""
        failures = []
        # A wrong setting is no fault of any build's.
        cpu_features.pinned()
        with self._builds.locked(self._progress):
            for name, get in self._candidates(fetch):
                try:
                    return self._verified(get())
                except (SetupError, OSError) as error:
                    failures.append(f"Passing over {name}. {error}")
                    self._progress(failures[-1])
        advice = f"Correct {RUNSC_SETTING}, or unset it." if named_binary() else HOW_TO_INSTALL
        raise SetupError("\n  ".join(["No build of gVisor works on this host.", *failures, advice]))

    def latest_release(self) -> Build:
        if (url := download.archive_url()) is None:
            raise SetupError(f"{download.SETTING} is `none`, so nothing is downloaded.")
        with self._builds.locked(self._progress):
            return self._verified(self._download(url))

    def _candidates(self, fetch: bool) -> Iterator[Candidate]:
        if binary := named_binary():
            yield str(binary), partial(self._builds.keep, binary, self._progress, offer=False)
            return
        if binary := find_tool("runsc"):
            yield str(binary), partial(self._builds.keep, binary, self._progress)
        kept, url = self._builds.offered(), download.archive_url()
        recent = [build for build in kept if build.age_days <= RECENT_DAYS]
        yield from map(_as_candidate, recent)
        if fetch and url:
            yield "gVisor's latest release", partial(self._download, url)
        yield from map(_as_candidate, kept[len(recent) :])
        if fetch:
            yield "the distribution's package", self.unpack_package

    def _download(self, url: str) -> Build:
        checksum, record_file = (
            download.published_checksum(url),
            self._builds.entries.folder / "last-download.json",
        )
        last = read_manifest(record_file)
        if last and last["sha512"] == checksum and (build := self._builds.by_digest(last["digest"])):
            return build
        self._progress("Downloading gVisor's latest release")
        with self._builds.entries.draft() as scratch:
            build = self._builds.keep(download.fetch(url, checksum, scratch), self._progress)
        write_manifest(record_file, sha512=checksum, digest=build.digest)
        return build

    def unpack_package(self) -> Build:
        with self._builds.entries.draft() as scratch:
            return self._builds.keep(fetch_package(scratch, self._progress), self._progress)

    def _verified(self, build: Build) -> Build:
        image, record_file = ImageStore(self._store).named(DEFAULT_NAME), build.binary.with_name("trial.json")
        conditions = [platform.node(), platform.release(), image and image.digest]
        conditions += cpu_pinning.annotations(build).values()
        if self._again or (read_manifest(record_file) or {}).get("passed") != conditions:
            self._progress(f"Trying gVisor {build.version} on a real sandbox")
            record_file.unlink(missing_ok=True)
            trial.run(self._store, build)
            write_manifest(record_file, passed=conditions)
        self._builds.entries.touch(build.digest)
        return build


def _as_candidate(build: Build) -> Candidate:
    return f"gVisor {build.version} in the store", lambda: build
