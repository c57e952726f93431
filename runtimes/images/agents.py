"""Copies of the guest agent, by content. A restored sandbox mounts the very copy that it booted from."""

import hashlib
import py_compile
import shlex
import sys
from pathlib import Path

from runtimes.base.durable import sync_path
from runtimes.base.tools import SetupError
from runtimes.images import interpreter
from runtimes.images.digest_store import DigestStore
from runtimes.images.image_store import DEFAULT_NAME, ImageStore

GUEST_PATH = "/.stockade"
_PACKAGE = Path(__file__).resolve().parent.parent
PYTHON_ARGV = [*interpreter.argv(f"{GUEST_PATH}/python"), "-IS", "-X", "utf8"]
# What a sandbox runs first. Snapshots from release 0.1.0 restore only under these very arguments.
BOOT_ARGV = [
    *PYTHON_ARGV,
    "-c",
    f"import sys; sys.path.append({GUEST_PATH!r}); from runtimes.guest.agent import main; main()",
]


def importer_sources() -> dict[str, bytes]:
    """For a driver that must run the importer, or make a copy, where the volume is."""
    names = [f"base/{name}.py" for name in ("importer", "durable", "tree_copy", "extents", "syscalls")]
    return {f"{_PACKAGE.name}/{name}": (_PACKAGE / name).read_bytes() for name in names}


class AgentStore:
    def __init__(self, root: Path) -> None:
        self._entries = DigestStore(root / "agents")
        self._images = ImageStore(root)

    def by_digest(self, digest: str) -> Path | None:
        folder = self._entries.entry(digest)
        return folder if folder.is_dir() else None

    def ensure_current(self) -> str:
        paths = [
            _PACKAGE / "__init__.py",
            *_PACKAGE.glob("channel/*.py"),
            *_PACKAGE.glob("guest/*.py"),
            *_PACKAGE.glob("guest/*.cjs"),
        ]
        sources = {path.relative_to(_PACKAGE.parent): path.read_bytes() for path in sorted(paths)}
        if (image := self._images.named(DEFAULT_NAME)) is None:
            raise SetupError("The store has no default image, from which the agent takes its Python.")
        # The image's digest stands for the interpreter, which is slow to read.
        digest = hashlib.sha256(repr((sources, image.digest, interpreter.RECIPE)).encode()).hexdigest()
        self._entries.folder.mkdir(parents=True, exist_ok=True)
        with self._entries.locked(lambda _: None):
            if self.by_digest(digest) is None:
                with image.tree() as tree:
                    python = interpreter.files_from(tree)
                sources |= {Path("python", name): content for name, content in python.items()}
                with self._entries.draft() as draft:
                    self._fill(draft, sources)
                    draft.rename(self._entries.entry(digest))
                sync_path(self._entries.folder)
            self._entries.touch(digest)
        return f"sha256:{digest}"

    def _fill(self, draft: Path, sources: dict[Path, bytes]) -> None:
        for name, source in sources.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(source)
        shim = shlex.join([*PYTHON_ARGV, f"{GUEST_PATH}/runtimes/guest/sudo_shim.py"])
        (draft / "runtimes/guest/sudo").write_text(f'#!/bin/sh\nexec {shim} "$@"\n')
        # The mount is read-only, so the guest would otherwise compile the agent at every boot.
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        for path in draft.rglob("*.py"):
            compiled = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
            shown = f"{GUEST_PATH}/{path.relative_to(draft)}"
            py_compile.compile(str(path), str(compiled), shown, invalidation_mode=unchecked)
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o755)
            sync_path(path)
