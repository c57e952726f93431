"""The process that builds an image on first use. It prints lines of JSON, each a `stage` or an `error`."""

import json
import re
import sys
from pathlib import Path

from runtimes.base.tools import SetupError
from runtimes.images import additions, default_image, recipes
from runtimes.images.image_store import SAVING, ImageStore

STAGES = [*additions.DOWNLOADS, *default_image.STEPS.values(), SAVING]
LINES_OF_CAUSE = 2


def _report(line: str) -> None:
    if (stage := line.strip()) in STAGES:
        print(json.dumps({"stage": f"step {STAGES.index(stage) + 1} of {len(STAGES)}, {stage}"}), flush=True)


def cause_for_tenants(error: str) -> str:
    """Its first and last lines. URLs are cut to their host and paths left out, since they can hold tokens."""
    first, *output = error.splitlines()
    text = " ".join([first, *output[-LINES_OF_CAUSE:]])
    return " ".join(_without_path(word) for word in text.split())[:1000]


def _without_path(word: str) -> str:
    if url := re.search(r"https?://(?:\S*@)?([\w.-]+(?::\d+)?)", word):
        return url[1]
    return "..." if "/" in word else word


def build(store: ImageStore, name: str) -> None:
    try:
        store.build(name, recipes.read(recipes.shipped(name)), _report, overwrite=False)
    except (SetupError, OSError) as error:
        print(json.dumps({"error": cause_for_tenants(str(error))}), flush=True)


if __name__ == "__main__":
    build(ImageStore(Path(sys.argv[1])), sys.argv[2])
