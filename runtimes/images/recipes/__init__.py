"""Recipes: what an image adds to the default one. Those in this folder are built on first use."""

import re
import tomllib
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, ValidationError, convert, structs

from runtimes.base.tools import SetupError

MAX_BYTES = 16 * 1024
# Nothing that apt or mmdebstrap would take for an option, a pattern or a file.
PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+]")
SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    packages: tuple[str, ...] = ()
    # A major version of Node.js.
    node: Annotated[int, Meta(gt=0)] | None = None
    # The path of a requirements file for pip, with hashes.
    requirements: str | None = None

    def __str__(self) -> str:
        """Empty for the default image."""
        node = f"Node.js {self.node}" if self.node else ""
        parts = ", ".join(filter(None, [" ".join(self.packages), node, Path(self.requirements or "").name]))
        return f"packages: {parts}" if parts else ""


def shipped(name: str) -> Path:
    if name not in SHIPPED:
        raise SetupError(f"Name a recipe's file: Stockade ships only {', '.join(SHIPPED)}.")
    return SHIPPED[name]


def read(path: Path) -> Recipe:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it has more than {MAX_BYTES} bytes")
        settings = tomllib.loads(content.decode())
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"Cannot read the recipe {path}: {error}") from error
    try:
        recipe = convert(settings, Recipe)
    except ValidationError as error:
        raise SetupError(f'{path}: {error}. A recipe looks like this: packages = ["ruby"]') from None
    for name in recipe.packages:
        if not PACKAGE.fullmatch(name):
            raise SetupError(f"{name!r} in {path} is not the name of a package.")
    if recipe.requirements is None:
        return recipe
    if not (requirements := path.absolute().parent / recipe.requirements).is_file():
        raise SetupError(f"{path} names the requirements file {recipe.requirements!r}, which does not exist.")
    return structs.replace(recipe, requirements=str(requirements))
