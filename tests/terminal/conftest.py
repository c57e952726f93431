import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.terminal.support import HERE, BlockingTerminal, Oracle


@pytest.fixture(scope="session")
def oracle():
    folder = HERE / "oracle"
    if not (folder / "node_modules/@xterm/headless").is_dir():
        pytest.fail(f"The terminal oracle is not installed. Run `npm ci` in {folder}.")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", "oracle.js"], cwd=folder, encoding="utf-8", **pipes) as process:
        yield Oracle(process)


@pytest.fixture
def new_terminal(tmp_path):
    """Makes terminals, in `folder` or else each in a folder of its own."""
    terminals = []

    def create(cols=80, rows=24, *, folder=None, limit=10_000_000):
        folder = folder or Path(tempfile.mkdtemp(dir=tmp_path))
        terminals.append(BlockingTerminal.create(folder, cols, rows, limit))
        return terminals[-1]

    yield create
    for terminal in terminals:
        terminal.close()
