"""QEMU with its libraries and firmware, a guest kernel, and busybox, kept together under one digest.

Each build is kept, because a snapshot restores only under the one that made it.
"""

import lzma
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from runtimes.base.tools import Progress, SetupError, run_tool
from runtimes.images.apt_sources import host_sources
from runtimes.images.digest_store import DigestStore, read_manifest, write_manifest
from runtimes.images.image_store import NAME_SUFFIX, measure_tree
from runtimes.images.private_apt import PrivateApt

FOLDER = "microvm-builds"
KERNEL_PACKAGE = "linux-image-cloud-amd64"
LOADER = "ld-linux-x86-64.so.2"
FIRMWARE = ("bios-microvm.bin", "linuxboot_dma.bin", "kvmvapic.bin", "pvh.bin")
# In the order of loading. One that the kernel has built in has no file.
MODULES = (
    "virtio_ring",
    "virtio",
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio_balloon",
    "overlay",
)
# Loaded only with the option `docker`, each after those that it depends on.
DOCKER_MODULES = (
    *("veth", "br_netfilter", "nf_conntrack_netlink", "nft_compat", "nft_chain_nat"),
    *("xt_addrtype", "xt_conntrack", "xt_MASQUERADE", "xt_nat", "xt_tcpudp"),
)
DOCKER_FOLDER = "docker-modules"


@dataclass(frozen=True)
class Build:
    digest: str
    version: str
    files: Path

    @property
    def runs_docker(self) -> bool:
        return (self.files / DOCKER_FOLDER).exists()


class BuildStore:
    def __init__(self, root: Path) -> None:
        self._entries = DigestStore(root / FOLDER)
        self.pointer = self._entries.folder / f"current{NAME_SUFFIX}"

    def by_digest(self, digest: str) -> Build | None:
        manifest = self._entries.manifest(digest)
        return Build(digest, manifest["version"], self._entries.entry(digest) / "files") if manifest else None

    def all(self) -> list[Build]:
        return [build for build in map(self.by_digest, self._entries.digests()) if build]

    def current(self) -> Build | None:
        pointer = read_manifest(self.pointer)
        return self.by_digest(pointer["digest"]) if pointer else None

    def ensure_current(self, progress: Progress) -> Build:
        self._entries.ensure_private()
        with self._entries.locked(progress):
            if (build := self.current()) is None:
                return self._fetch(progress)
            try:
                return build if build.runs_docker else self._fetch(progress)
            except SetupError as error:
                # A host may have no mirror, and its build still serves every class without Docker.
                progress(f"Keeping {build.version}, which cannot run Docker: {error}")
                return build

    def _fetch(self, progress: Progress) -> Build:
        sources = host_sources()
        progress(f"Fetching QEMU and a guest kernel from {sources[0].suite}")
        with self._entries.draft() as draft, self._entries.draft() as scratch:
            apt, files = PrivateApt(scratch / "apt", sources), draft / "files"
            (nothing := scratch / "nothing-installed").touch()
            apt.unpack_with_dependencies(
                ["qemu-system-x86", "busybox-static"], scratch / "root", installed=nothing
            )
            kernel = _extract_kernel(apt, files)
            qemu = _extract_qemu(scratch / "root", files)
            shutil.copy(_find(scratch / "root", "bin/busybox"), files / "initramfs")
            # QEMU reads them as a user of its own.
            for path in (files, *files.rglob("*")):
                path.chmod(0o755)
            digest, version = measure_tree(files)[0], f"QEMU {qemu}, Linux {kernel}"
            self._entries.publish(draft, digest, version=version)
        write_manifest(self.pointer, digest=digest)
        return Build(digest, version, self._entries.entry(digest) / "files")


def _find(root: Path, pattern: str) -> Path:
    for path in sorted(root.rglob(pattern)):
        if not path.is_symlink():
            return path
    raise SetupError(f"The distribution's packages lack {pattern}, which a microVM needs.")


def _extract_kernel(apt: PrivateApt, files: Path) -> str:
    package = next(
        (name for name in apt.dependencies(KERNEL_PACKAGE) if name.startswith("linux-image-")), None
    )
    if package is None:
        raise SetupError(f"The microVM needs Debian's {KERNEL_PACKAGE}, which the host's mirror lacks.")
    version = apt.versions(package)[0]
    root = apt.unpack(package, version)
    (files / "initramfs").mkdir(parents=True)
    shutil.copy(_find(root, "vmlinuz-*"), files / "vmlinuz")
    found = {path.name.partition(".")[0].replace("-", "_"): path for path in root.rglob("*.ko*")}
    for number, name in enumerate(MODULES):
        if name in found:
            (files / f"initramfs/{number}-{name}.ko").write_bytes(_read_module(found[name]))
    (files / DOCKER_FOLDER).mkdir()
    for number, (name, content) in enumerate(in_loading_order(DOCKER_MODULES, found).items()):
        (files / DOCKER_FOLDER / f"docker-{number:02}-{name}.ko").write_bytes(content)
    return version


def _read_module(path: Path) -> bytes:
    return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()


def in_loading_order(names: Iterable[str], found: dict[str, Path]) -> dict[str, bytes]:
    """The modules, and all that they depend on. One that the kernel has built in is not in `found`."""
    ordered: dict[str, bytes] = {}
    for name in filter(found.__contains__, names):
        content = _read_module(found[name])
        depends = b",".join(re.findall(rb"\0depends=([\w,-]*)\0", content)).decode().replace("-", "_")
        ordered |= in_loading_order(depends.split(","), found) | {name: content}
    return ordered


def _extract_qemu(root: Path, files: Path) -> str:
    """With every library, so that no upgrade of the host changes it."""
    qemu, loader = _find(root, "bin/qemu-system-x86_64"), _find(root, LOADER)
    folders = ":".join(str(root / name) for name in ("lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu"))
    load = [str(loader), "--inhibit-cache", "--library-path", folders]
    listing = run_tool([*load, "--list", qemu], purpose="list QEMU's libraries")
    for name in ("lib", "firmware"):
        (files / name).mkdir()
    for name, path in re.findall(r"^\s*([^/\s]+) => (/.*) \(0x", listing, re.MULTILINE):
        shutil.copy(path, files / "lib" / name)
    for path in (loader, *root.rglob("accel-tcg-x86_64.so")):
        shutil.copy(path, files / "lib")
    for name in FIRMWARE:
        shutil.copy(_find(root, name), files / "firmware")
    shutil.copy(qemu, files / "qemu")
    return run_tool([*load, qemu, "--version"], purpose="ask QEMU for its version").split()[3]
