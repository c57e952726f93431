"""Recipes: the packages that an image has beside the default one's. Those in this folder are shipped."""

import re
import tomllib
from pathlib import Path

from runtimes.base.tools import SetupError

MAX_BYTES = 16 * 1024
# Nothing that apt or mmdebstrap would take for an option, a pattern or a file.
PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+]")


def shipped(name: str) -> Path:
    paths = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
    if name not in paths:
        raise SetupError(f"Name a recipe's file: Stockade ships only {' and '.join(paths)}.")
    return paths[name]


def packages_in(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it has more than {MAX_BYTES} bytes")
        recipe = tomllib.loads(content.decode())
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"Cannot read the recipe {path}: {error}") from error
    if list(recipe) != ["packages"] or not isinstance(recipe["packages"], list):
        raise SetupError(f'{path} must have one setting, such as: packages = ["jq", "ruby"]')
    for name in recipe["packages"]:
        if not isinstance(name, str) or not PACKAGE.fullmatch(name):
            raise SetupError(f"{name!r} in {path} is not the name of a package.")
    return recipe["packages"]
