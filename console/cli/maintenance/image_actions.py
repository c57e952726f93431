"""What `stockade image` does to the store. It may run as root, so it must not import Django."""

import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from msgspec import convert

from runtimes.base import packages as host_packages
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.images import garbage, oci
from runtimes.images.image_store import Image, ImageStore
from runtimes.images.recipes import Recipe
from runtimes.protocol.shared import NamedImage

REQUEST_VARIABLE = "STOCKADE_IMAGE_REQUEST"

# For --json, and for people.
Result = tuple[dict[str, Any], list[str]]


def _printable(text: str) -> str:
    """An error may quote an image or a registry."""
    return "".join(each if each.isprintable() or each == "\n" else "?" for each in text)


def _progress(line: str) -> None:
    print(_printable(line), file=sys.stderr, flush=True)


def _describe_image(image: Image | NamedImage) -> dict[str, Any]:
    return {field: getattr(image, field) for field in ("name", "digest", "size_bytes", "source")}


def _build(store: ImageStore, name: str, recipe: dict[str, Any]) -> Result:
    image = store.build(name, convert(recipe, Recipe), _progress)
    return _describe_image(image), [image.digest]


def _import(store: ImageStore, name: str, source: dict[str, Any], max_bytes: int) -> Result:
    host_packages.install(host_packages.missing_packages(host_packages.FOR_IMPORTS), _progress)
    image = store.import_from(name, oci.Source(**source), max_bytes, _progress)
    return _describe_image(image), [image.digest]


def _list(store: ImageStore) -> Result:
    items = [_describe_image(image) for image in store.names() if image.digest]
    items += [_describe_image(image) | {"name": None} for image in store.unnamed()]
    rows = [("NAME", "DIGEST", "MiB", "SOURCE")]
    rows += [
        (each["name"] or "-", each["digest"][:19], each["size_bytes"] >> 20, each["source"]) for each in items
    ]
    width = max(len(row[0]) for row in rows)
    lines = [
        f"{name:{width}}  {digest:19}  {size:>5}  {source}".rstrip() for name, digest, size, source in rows
    ]
    return {"items": items}, lines


def _remove(store: ImageStore, name: str) -> Result:
    image = store.remove_name(name, _progress)
    return _describe_image(image), [
        f"Removed the name {name}. Its files are collected once nothing needs them."
    ]


def _collect(store: ImageStore, forget: list[str]) -> Result:
    for folder in forget:
        garbage.forget(store.root, Path(folder))
    collected = garbage.collect(store.root, _progress)
    lines = [f"Removed the {each['kind']} {each['digest']}" for each in collected.removed]
    lines += [
        f"Kept the {each['kind']} {each['digest']}: a session may have chosen it just now. "
        f"Collect again in {garbage.GRACE_SECONDS // 60} minutes."
        for each in collected.waiting
    ]
    return asdict(collected), lines or ["Everything in the store is needed."]


ACTIONS: dict[str, Callable[..., Result]] = {
    "build": _build,
    "import": _import,
    "ls": _list,
    "rm": _remove,
    "collect": _collect,
}


def execute(request: dict[str, Any]) -> int:
    os.umask(0o022)
    # Unwinding removes a half-made image.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    store = ImageStore(Layout.from_environment().images)
    try:
        result, lines = ACTIONS[request["action"]](store, **request["fields"])
    except (SetupError, OSError) as error:
        _progress(f"stockade: {error}")
        return 1
    print(json.dumps(result) if request["json"] else _printable("\n".join(lines)))
    return 0


if __name__ == "__main__":
    sys.exit(execute(json.loads(os.environ.pop(REQUEST_VARIABLE))))
