"""Copies of the guest agent, by content. A restored sandbox mounts the very copy that it booted from."""

import hashlib
import os
import py_compile
import shutil
import sys
import tempfile
from pathlib import Path

from runtimes.storage.durable import sync_path

GUEST_PATH = "/.stockade"
_PACKAGE = Path(__file__).resolve().parent.parent


def boot_argv(folder: Path) -> list[str]:
    """What a sandbox runs first, once this copy of the agent is at GUEST_PATH."""
    boot = f"import sys; sys.path.append({GUEST_PATH!r}); from runtimes.guest.agent import main; main()"
    return ["/usr/bin/python3", "-IS", "-X", "utf8", "-c", boot]


class AgentStore:
    def __init__(self, root: Path) -> None:
        self._root = root / "agents"

    def by_digest(self, digest: str) -> Path | None:
        folder = self._root / digest.removeprefix("sha256:")
        return folder if folder.is_dir() else None

    def ensure_current(self) -> str:
        paths = [
            _PACKAGE / "__init__.py",
            *_PACKAGE.glob("channel/*.py"),
            *_PACKAGE.glob("guest/*.py"),
            *_PACKAGE.glob("guest/*.cjs"),
        ]
        sources = {path.relative_to(_PACKAGE.parent): path.read_bytes() for path in sorted(paths)}
        digest = hashlib.sha256(repr(sources).encode()).hexdigest()
        if self.by_digest(digest) is None:
            self._install(sources, self._root / digest)
        return f"sha256:{digest}"

    def _install(self, sources: dict[Path, bytes], folder: Path) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=self._root, prefix="."))
        for name, source in sources.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(source)
        # The mount is read-only, so the guest would otherwise compile the agent at every boot.
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        for path in draft.rglob("*.py"):
            compiled = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
            shown = f"{GUEST_PATH}/{path.relative_to(draft)}"
            py_compile.compile(str(path), str(compiled), shown, invalidation_mode=unchecked)
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o755)
            sync_path(path)
        try:
            os.rename(draft, folder)
        except OSError:
            # Another installation that shares the store was first.
            shutil.rmtree(draft)
        sync_path(self._root)
