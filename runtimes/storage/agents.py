"""Copies of the guest agent, by content. A restored sandbox mounts the very copy that it booted from."""

import hashlib
import os
import py_compile
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from runtimes.storage import interpreter
from runtimes.storage.durable import sync_path
from runtimes.storage.images import DEFAULT_NAME, ImageStore

GUEST_PATH = "/.stockade"
_PACKAGE = Path(__file__).resolve().parent.parent


def python_argv(folder: Path) -> list[str]:
    """The interpreter of this copy of the agent, in a sandbox. An early copy uses the image's."""
    own = (folder / "python").is_dir()
    return [*(interpreter.argv(f"{GUEST_PATH}/python") if own else ["/usr/bin/python3"]), "-IS", "-X", "utf8"]


def boot_argv(folder: Path) -> list[str]:
    """What a sandbox runs first, once this copy of the agent is at GUEST_PATH."""
    boot = f"import sys; sys.path.append({GUEST_PATH!r}); from runtimes.guest.agent import main; main()"
    return [*python_argv(folder), "-c", boot]


class AgentStore:
    def __init__(self, root: Path) -> None:
        self._root = root / "agents"
        self._images = ImageStore(root)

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
        image = self._images.named(DEFAULT_NAME)
        # The image's digest stands for the interpreter, which is slow to read.
        digest = hashlib.sha256(
            repr((sources, image and image.digest, interpreter.RECIPE)).encode()
        ).hexdigest()
        if self.by_digest(digest) is None:
            if image:
                with image.tree() as tree:
                    sources |= {
                        Path("python", name): file for name, file in interpreter.files_from(tree).items()
                    }
            self._install(sources, self._root / digest)
        return f"sha256:{digest}"

    def _install(self, sources: dict[Path, bytes], folder: Path) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=self._root, prefix="."))
        for name, source in sources.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(source)
        shim = shlex.join([*python_argv(draft), f"{GUEST_PATH}/runtimes/guest/sudo_shim.py"])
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
        try:
            os.rename(draft, folder)
        except OSError:
            # Another installation that shares the store was first.
            shutil.rmtree(draft)
        sync_path(self._root)
