"""What a recipe takes from outside the distribution: wheels from PyPI, and Node.js from conda-forge.

The host downloads them, through its own mirrors, and checks their hashes. None of their code runs.
"""

import asyncio
import importlib.util
import shlex
import shutil
from pathlib import Path

from runtimes.base.packages import install, missing_packages
from runtimes.base.tools import Progress, SetupError, run_tool
from runtimes.images import conda
from runtimes.images.recipes import Recipe

DOWNLOADS = (WHEELS_STEP := "downloading Python packages", NODE_STEP := "downloading Node.js")
# The image has the same one, since it is made from the host's distribution.
PYTHON = "/usr/bin/python3"
NODE_PREFIX = "opt/node"

# By name, or `pip freeze` would give each as a path that no longer exists.
_INSTALL_WHEELS = (
    f"env -i PIP_BREAK_SYSTEM_PACKAGES=1 {PYTHON} -m pip install --no-index --no-deps --no-cache-dir "
    "--ignore-installed --find-links /wheels $(ls /wheels | cut -d- -f1) && rm -r /wheels"
)
# Its own `bin` stays off PATH, where its openssl and zstd would hide the distribution's.
# With these two prefixes, `npm install -g` works with sudo and without.
_INSTALL_NODE = (
    f"cd /usr/local/bin && ln -s /{NODE_PREFIX}/bin/node . && ln npm npx && "
    f"echo 'prefix=${{HOME}}/.local' >>/{NODE_PREFIX}/lib/node_modules/npm/npmrc && "
    "echo prefix=/usr/local >/root/.npmrc"
)


def fetch(recipe: Recipe, scratch: Path, progress: Progress) -> list[str]:
    """Returns the options by which mmdebstrap installs them. They must be its last hooks."""
    if not (recipe.requirements or recipe.node):
        return []
    root, archive, scripts = scratch / "additions", scratch / "additions.tar", []
    if recipe.requirements:
        progress(f"  {WHEELS_STEP}")
        _download_wheels(recipe.requirements, root / "wheels")
        scripts.append(_INSTALL_WHEELS)
    if recipe.node:
        progress(f"  {NODE_STEP}")
        wanted, cache = [f"nodejs {recipe.node}.*"], scratch / "conda"
        asyncio.run(conda.install(wanted, root / NODE_PREFIX, cache, runs_at=f"/{NODE_PREFIX}"))
        (programs := root / "usr/local/bin").mkdir(parents=True)
        shutil.copyfile(Path(__file__).with_name("files") / "npm", programs / "npm").chmod(0o755)
        scripts.append(_INSTALL_NODE)
    as_root = ("--numeric-owner", "--owner=0", "--group=0", "--mode=go-w,a+rX,a-s")
    # conda's records hold the mirror's URL, which may have a token.
    content = ("--exclude=conda-meta", "--directory", root, ".")
    run_tool(["tar", "--create", *as_root, "--file", archive, *content], purpose="pack the downloads")
    return [
        f"--customize-hook=tar-in {shlex.quote(str(archive))} /",
        *(f'--customize-hook=chroot "$1" sh -c {shlex.quote(script)}' for script in scripts),
    ]


def _download_wheels(requirements: str, folder: Path) -> None:
    pip = importlib.util.find_spec("pip")
    if not (pip and pip.origin):
        raise SetupError("Stockade's own Python has no pip. Add it with `python -m ensurepip`.")
    install(missing_packages({PYTHON: "python3"}), lambda _: None)
    # A source archive's build script would run on the host.
    options = ("--only-binary=:all:", "--require-hashes", "--no-deps", "--no-cache-dir", "--no-input")
    run_tool(
        [PYTHON, "-B", Path(pip.origin).parent, "download", *options, "--dest", folder, "-r", requirements],
        purpose="download the Python packages from the host's package index",
        env={"PIP_DISABLE_PIP_VERSION_CHECK": "1"},
    )
