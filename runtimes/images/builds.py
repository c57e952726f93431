"""The builds of gVisor. Each is kept, because a snapshot restores only under the build that made it."""

import hashlib
import re
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from runtimes.base.tools import Progress, SetupError, run_tool
from runtimes.images.digest_store import DigestStore, read_manifest, write_manifest

OLDEST_RELEASE = 20240729
# The folder of programs that a release keeps beside runsc.
HELPERS = "gvisor-bin"


@dataclass(frozen=True)
class Build:
    digest: str
    version: str
    binary: Path

    @property
    def age_days(self) -> int:
        return (date.today() - date.fromisoformat(str(release_of(self.version)))).days


def release_of(version: str) -> int:
    """The date in a version such as release-20240729.0 or 0.0~20240729.0-4, or 0 if it has none."""
    found = re.search(r"(?<![0-9a-f])20\d{6}(?![0-9a-f])", version)
    return int(found[0]) if found else 0


def newest_usable(versions: Iterable[str]) -> str | None:
    usable = [version for version in versions if release_of(version) >= OLDEST_RELEASE]
    return max(usable, key=release_of, default=None)


def version_of(binary: Path) -> str:
    output = run_tool([binary, "--version"], purpose=f"ask {binary} for its version")
    version = re.search(r"^runsc version (\S+)", output, re.MULTILINE)
    return version[1] if version else "unknown"


def _files_of(binary: Path) -> dict[str, Path]:
    helpers = sorted(filter(Path.is_file, binary.resolve().with_name(HELPERS).glob("*")))
    return {"runsc": binary.resolve()} | {f"{HELPERS}/{path.name}": path for path in helpers}


def _digest_of(binary: Path) -> str:
    """A digest of all its files. Without helpers it is that of runsc itself."""
    hashes = {}
    for name, path in _files_of(binary).items():
        with path.open("rb") as file:
            hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    whole = hashlib.sha256(repr(hashes).encode()).hexdigest()
    return "sha256:" + (whole if len(hashes) > 1 else hashes["runsc"])


class BuildStore:
    def __init__(self, root: Path) -> None:
        self.entries = DigestStore(root / "builds")

    def by_digest(self, digest: str) -> Build | None:
        manifest = self.entries.manifest(digest)
        if manifest is None:
            return None
        return Build(digest, manifest["version"], self.entries.entry(digest) / "runsc")

    def all(self) -> list[Build]:
        return [build for build in map(self.by_digest, self.entries.digests()) if build]

    def offered(self) -> list[Build]:
        """The builds that any installation may select, newest first."""
        builds = [build for build in self.all() if not build.binary.with_name("only-by-name").exists()]
        return sorted(builds, key=lambda build: (release_of(build.version), self._has_helpers(build)))[::-1]

    def newest(self) -> Build | None:
        return next(iter(self.offered()), None)

    def locked(self, progress: Progress) -> AbstractContextManager[None]:
        self.entries.ensure_private()
        return self.entries.locked(progress)

    def keep(self, binary: Path, progress: Progress, *, offer: bool = True) -> Build:
        """Copy a runsc and its helpers in. The caller holds the lock."""
        files = _files_of(binary)
        identity = [
            [str(path), (status := path.stat()).st_ino, status.st_size, status.st_ctime_ns]
            for path in files.values()
        ]
        # Hashing them again would add a second to every start.
        cache_file = self.entries.folder / ("last-offered.json" if offer else "last-named.json")
        cached = read_manifest(cache_file)
        if cached and cached["identity"] == identity and (build := self.by_digest(cached["digest"])):
            return build
        version = version_of(binary)
        if release_of(version) < OLDEST_RELEASE:
            raise SetupError(f"Its version is {version}, and {OLDEST_RELEASE} or later is needed.")
        progress(f"Keeping a copy of gVisor {version}")
        with self.entries.draft() as draft:
            (draft / HELPERS).mkdir()
            for name, path in files.items():
                shutil.copyfile(path, draft / name)
            # gVisor runs these as `nobody`.
            for path in (draft, *draft.rglob("*")):
                path.chmod(0o755)
            if not offer:
                (draft / "only-by-name").touch()
            digest = _digest_of(draft / "runsc")
            self.entries.publish(draft, digest, version=version)
        if offer:
            (self.entries.entry(digest) / "only-by-name").unlink(missing_ok=True)
        write_manifest(cache_file, identity=identity, digest=digest)
        return Build(digest, version, self.entries.entry(digest) / "runsc")

    def _has_helpers(self, build: Build) -> bool:
        return len(_files_of(build.binary)) > 1
