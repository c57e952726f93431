"""A root filesystem as a tree in memory. Links are followed here, so no image's path reaches the host."""

import io
import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import IO, Literal

from runtimes.base.tools import SetupError

MAX_LINKS_FOLLOWED = 40
MAX_DEPTH = 128


@dataclass(eq=False, slots=True)
class Node:
    """A file, folder or link. A node that appears twice in the tree is a hard link."""

    kind: Literal["folder", "file", "link"]
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    size: int = 0
    target: str = ""
    open: Callable[[], IO[bytes]] = io.BytesIO
    children: dict[str, "Node"] = field(default_factory=dict)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


class Tree:
    def __init__(self, root: Node | None = None) -> None:
        self.root = root or Node("folder")
        self.folders_made = 0

    @classmethod
    def of_folder(cls, folder: Path) -> "Tree":
        """Its names and content, without owners."""
        return cls(_node_at(str(folder)))

    def find(self, path: str) -> Node | None:
        return self._follow(path, make=False)

    def folder(self, path: str) -> Node:
        """As `mkdir -p` would make it."""
        node = self._follow(path, make=True)
        if node is None or node.kind != "folder":
            raise SetupError(f"{path[:200]!r} must be a folder in the image, and is not.")
        return node

    def put(self, path: str, node: Node) -> None:
        parent, _, name = path.rpartition("/")
        self.folder(parent).children[name] = node

    def write(self, path: str, text: str, mode: int = 0o644) -> None:
        content = text.encode(errors="surrogateescape")
        self.put(path, Node("file", mode, size=len(content), open=partial(io.BytesIO, content)))

    def remove_files(self, patterns: Sequence[str]) -> None:
        """A `*` matches across folders."""
        for path, folder in list(self.walk()):
            for name, node in list(folder.children.items()):
                if node.kind != "folder" and any(
                    fnmatchcase(f"{path}/{name}", f"./{each}") for each in patterns
                ):
                    del folder.children[name]

    def _follow(self, path: str, *, make: bool) -> Node | None:
        ancestors, remaining, links = [self.root], path.split("/")[::-1], 0
        while remaining:
            name = remaining.pop()
            if ancestors[-1].kind != "folder":
                return None
            if name == "..":
                ancestors = ancestors[:-1] or ancestors
            elif name not in ("", "."):
                if make and name not in ancestors[-1].children:
                    ancestors[-1].children[name] = Node("folder")
                    self.folders_made += 1
                if (node := ancestors[-1].children.get(name)) is None:
                    return None
                if node.kind == "link":
                    links += 1
                    remaining += node.target.split("/")[::-1]
                    ancestors = [self.root] if node.target.startswith("/") else ancestors
                else:
                    ancestors.append(node)
            if links > MAX_LINKS_FOLLOWED or len(ancestors) > MAX_DEPTH:
                raise SetupError(f"The image's path {path[:200]!r} loops, or is over {MAX_DEPTH} deep.")
        return ancestors[-1]

    def walk(self) -> Iterator[tuple[str, Node]]:
        """Every path, after its parent, which is always a real folder."""
        return _walk(".", self.root)

    def write_folder(self, root: Path) -> None:
        """Each name is made once, in a folder that was just made, so no link is ever followed."""
        first: dict[Node, Path] = {}
        for name, node in self.walk():
            path = root / name
            if first.setdefault(node, path) != path:
                os.link(first[node], path, follow_symlinks=False)
            elif node.kind == "folder":
                path.mkdir()
            elif node.kind == "link":
                path.symlink_to(node.target)
            else:
                with node.open() as content, path.open("xb") as file:
                    shutil.copyfileobj(content, file, 2**20)
        for node, path in first.items():
            os.chown(path, node.uid, node.gid, follow_symlinks=False)
            if node.kind != "link":
                path.chmod(node.mode)
            os.utime(path, (node.mtime, node.mtime), follow_symlinks=False)

    def write_tar(self, file: IO[bytes]) -> None:
        first: dict[Node, str] = {}
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for path, node in self.walk():
                info = tarfile.TarInfo(path)
                info.mode, info.uid, info.gid, info.mtime = node.mode, node.uid, node.gid, node.mtime
                if node.kind == "folder":
                    info.type = tarfile.DIRTYPE
                elif node.kind == "link":
                    info.type, info.linkname = tarfile.SYMTYPE, node.target
                elif first.setdefault(node, path) != path:
                    info.type, info.linkname = tarfile.LNKTYPE, first[node]
                else:
                    info.size = node.size
                with node.open() as content:
                    tar.addfile(info, content)


def _walk(path: str, node: Node) -> Iterator[tuple[str, Node]]:
    yield path, node
    for name in sorted(node.children):
        yield from _walk(f"{path}/{name}", node.children[name])


def _node_at(path: str) -> Node:
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        return Node("folder", children={name: _node_at(f"{path}/{name}") for name in os.listdir(path)})
    if stat.S_ISLNK(status.st_mode):
        return Node("link", target=os.readlink(path))
    return Node("file", size=status.st_size, open=lambda: open(path, "rb"))
