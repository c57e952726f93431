"""The agent's own Python, extracted from an image with its loader and libraries, so it runs in any image."""

import io
import re
import struct
import zipfile
from collections.abc import Iterator

from runtimes.base.tools import SetupError
from runtimes.images.tree import Node, Tree

# Raise this with every change to what is taken: each store then makes a new copy of the agent.
RECIPE = 4
OLDEST_MINOR = 11
EXTENSIONS = re.compile(
    r"(_(bisect|blake2|contextvars|ctypes|datetime|heapq|json|md5|opcode|posixsubprocess|queue|random|sha\d+"
    r"|socket|struct|typing)|array|binascii|fcntl|grp|math|mmap|resource|select|termios|unicodedata|zlib)\."
)
PACKAGES = (
    "collections",
    "ctypes",
    "encodings",
    "importlib",
    "json",
    "logging",
    "pathlib",
    "re",
    "string",
    "sysconfig",
    "urllib",
)
EXCLUDED = re.compile(r"encodings/(?!__init__|aliases|ascii|idna|latin_1|utf_8)|_?pyd|_sysconfig|turtle|site")
_LOAD, _DYNAMIC, _INTERP, _NEEDED, _STRTAB = 1, 2, 3, 1, 5


def argv(home: str) -> list[str]:
    """The loader is told by arguments, since a variable would reach the workload."""
    return [f"{home}/ld.so", "--library-path", f"{home}/lib", f"{home}/bin/python3"]


def files_from(tree: Tree) -> dict[str, bytes]:
    prefix, version, program = _find_python(tree)
    library = f"{prefix}/lib/python{version}"
    files = {"bin/python3": program.read()}
    for name, node in _children(tree, f"{library}/lib-dynload").items():
        if EXTENSIONS.match(name) and node.kind == "file":
            files[f"lib/python{version}/lib-dynload/{name}"] = node.read()
    loader = _dependencies(files["bin/python3"])[0]
    if "ld-linux" not in loader:
        raise SetupError("The default image's Python must be linked with glibc, as Debian's is.")
    # A session's own /etc/ld.so.preload lasts, and could keep its agent from ever starting again.
    files["ld.so"] = _read(tree, [loader]).replace(b"/etc/ld.so.preload\0", b"/.stockade/nothing\0")
    folders = [f"{prefix}/lib", "lib64", "usr/lib64"]
    folders += [
        f"{top}/{name}" for top in ("lib", "usr/lib") for name in _children(tree, top) if "-linux-gnu" in name
    ]
    unexamined = list(files.values())
    while unexamined:
        for name in _dependencies(unexamined.pop())[1]:
            if f"lib/{name}" not in files and not loader.endswith(name):
                files[f"lib/{name}"] = _read(tree, [f"{folder}/{name}" for folder in folders])
                unexamined.append(files[f"lib/{name}"])
    # One file, because each look-up of a name is slow under gVisor.
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, node in _modules(tree, library, tag := version.replace(".", "")):
            archive.writestr(zipfile.ZipInfo(name), node.read())
    return files | {f"lib/python{tag}.zip": packed.getvalue()}


def _find_python(tree: Tree) -> tuple[str, str, Node]:
    for prefix in ("usr", "usr/local"):
        for name in sorted(_children(tree, f"{prefix}/bin"), reverse=True):
            found, program = re.fullmatch(r"python(3\.(\d+))", name), tree.find(f"{prefix}/bin/{name}")
            if found and program and int(found[2]) >= OLDEST_MINOR:
                return prefix, found[1], program
    raise SetupError(
        f"The default image needs Python 3.{OLDEST_MINOR} or later in /usr or /usr/local, "
        "because the agent's interpreter is taken from it."
    )


def _children(tree: Tree, path: str) -> dict[str, Node]:
    folder = tree.find(path)
    return dict(sorted(folder.children.items())) if folder else {}


def _read(tree: Tree, paths: list[str]) -> bytes:
    for node in filter(None, map(tree.find, paths)):
        return node.read()
    raise SetupError(f"The default image lacks {paths[0].rpartition('/')[2]!r}, which its Python needs.")


def _modules(tree: Tree, library: str, tag: str) -> Iterator[tuple[str, Node]]:
    for package in ("", *(f"{name}/" for name in PACKAGES)):
        for name, source in _children(tree, f"{library}/{package}").items():
            if name.endswith(".py") and source.kind == "file" and not EXCLUDED.match(package + name):
                compiled = tree.find(f"{library}/{package}__pycache__/{name[:-3]}.cpython-{tag}.pyc")
                yield (f"{package}{name}c", compiled) if compiled else (package + name, source)


def _dependencies(elf: bytes) -> tuple[str, list[str]]:
    """The loader and the libraries that a 64-bit ELF file names. `ldd` would run the image's code."""

    def text_at(offset: int) -> str:
        return elf[offset : elf.index(b"\0", offset)].decode()

    try:
        if not elf.startswith(b"\x7fELF\x02\x01"):
            raise ValueError
        start, size, count = struct.unpack_from("<Q14xHH", elf, 32)
        segments = [struct.unpack_from("<I4xQQ8xQ", elf, start + size * index) for index in range(count)]
        loader, entries = "", []
        for kind, offset, _, length in segments:
            if kind == _INTERP:
                loader = text_at(offset)
            elif kind == _DYNAMIC:
                entries = list(struct.iter_unpack("<qQ", elf[offset : offset + length]))
        table = dict(entries)[_STRTAB]
        (strings,) = (
            table - address + offset
            for kind, offset, address, length in segments
            if kind == _LOAD and address <= table < address + length
        )
        libraries = [text_at(strings + value) for kind, value in entries if kind == _NEEDED]
        # Each becomes the name of a file on the host.
        if not all(re.fullmatch(r"\w[\w.+-]*", name) for name in libraries):
            raise ValueError
    except (ValueError, KeyError, struct.error) as error:
        raise SetupError("The default image's Python is not a dynamically linked 64-bit program.") from error
    return loader, libraries
