"""Using the host's mirrors without changing the host's own apt state."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runtimes.base.tools import SetupError, run_tool
from runtimes.images.apt_sources import APT_FOLDER, Source, errors_without_tokens, host_sources

CONNECTION_SETTING = re.compile(
    r"Acquire::(https?::|ftp::|Check-Valid-Until |Check-Date |ForceIPv[46] |Retries )", re.IGNORECASE
)


def connection_settings() -> str:
    """How the host's apt reaches its mirrors, as apt.conf text. It may hold a proxy's password."""
    dump = subprocess.run(["apt-config", "dump", "--no-empty", "Acquire"], capture_output=True, text=True)
    if dump.returncode != 0:
        raise SetupError(f"Could not read apt's configuration: {dump.stderr.strip()}")
    lines = [
        'Acquire::Retries "3";',
        *filter(CONNECTION_SETTING.match, dump.stdout.splitlines()),
        f'Dir::Etc::netrc "{APT_FOLDER}/auth.conf";',
        f'Dir::Etc::netrcparts "{APT_FOLDER}/auth.conf.d";',
    ]
    return "\n".join(lines) + "\n"


def write_sources(path: Path, sources: Sequence[Source]) -> None:
    path.write_text("".join(source.line() + "\n" for source in sources))


def require_mirror() -> None:
    """Fails within a minute where a build, with its retries, would wait many for a silent mirror."""
    with tempfile.TemporaryDirectory() as folder:
        PrivateApt(Path(folder), host_sources()).update("-oAcquire::Retries=0", "-oAcquire::http::Timeout=10")


class PrivateApt:
    """An apt whose sources, lists and hooks are all its own, under `folder`."""

    def __init__(self, folder: Path, sources: Sequence[Source]) -> None:
        self.folder, self._sources = folder, sources
        for name in ("etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/apt/lists", "var/cache/apt"):
            (folder / name).mkdir(parents=True)
        (folder / "status").touch()
        write_sources(folder / "etc/apt/sources.list", sources)
        (folder / "apt.conf").write_text(
            f'Dir "{folder}/";\n'
            f'Dir::State::status "{folder}/status";\n'
            'Acquire::Languages "none";\n'
            # apt's own download user cannot enter the store.
            'APT::Sandbox::User "root";\n' + connection_settings()
        )

    def update(self, *options: str) -> None:
        purpose = "read the package lists from the mirror"
        self._run("apt-get", "update", "--error-on=any", *options, purpose=purpose)

    def versions(self, package: str) -> list[str]:
        """Every version of `package` that the sources offer."""
        self.update()
        listing = self._run("apt-cache", "madison", package, purpose=f"look up {package}")
        return [line.split("|")[1].strip() for line in listing.splitlines() if line.count("|") == 2]

    def dependencies(self, package: str) -> list[str]:
        """The packages that `package` depends on. There are none if the sources do not offer it."""
        if not self.versions(package):
            return []
        listing = self._run("apt-cache", "depends", package, purpose=f"look up {package}")
        return re.findall(r"^\s*Depends: (\S+)", listing, re.MULTILINE)

    def unpack(self, package: str, version: str) -> Path:
        """Download a package, checked against the signed lists, and return the folder of its files."""
        self._run("apt-get", "download", f"{package}={version}", purpose=f"download {package}")
        (archive,) = self.folder.glob(f"{package}_*.deb")
        self._run("dpkg-deb", "--extract", archive.name, package, purpose=f"unpack {package}")
        return self.folder / package

    def unpack_with_dependencies(self, packages: Sequence[str], root: Path, *, installed: Path) -> None:
        """Unpack the packages into `root`, with all that they need and the dpkg status `installed` lacks."""
        shutil.copy(installed, self.folder / "status")
        root.mkdir(exist_ok=True)
        self._run("apt-get", "update", purpose="read the package lists from the mirror")
        options = ("--yes", "--download-only", "--no-install-recommends")
        self._run("apt-get", "install", *options, *packages, purpose=f"download {', '.join(packages)}")
        for archive in self.folder.glob("var/cache/apt/archives/*.deb"):
            self._run("dpkg-deb", "--extract", str(archive), str(root), purpose=f"unpack {archive.name}")

    def _run(self, *argv: str, purpose: str) -> str:
        env = {"APT_CONFIG": str(self.folder / "apt.conf")}
        with errors_without_tokens(self._sources):
            return run_tool(argv, purpose=purpose, cwd=self.folder, env=env)
