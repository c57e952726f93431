"""Decodes images and HTML in a confined child, so that no decoder runs in the web server or the worker."""

import math
import subprocess
import sys
import threading
from enum import Enum
from typing import IO, Literal

from runtimes.base import python_child
from runtimes.base.sizes import MIB
from sessions.formats.inspection import media
from sessions.formats.inspection.images import Structure, image_structure
from sessions.formats.inspection.text import read_at

MAX_IMAGE_BYTES = 32 * MIB
MAX_PIXELS = 50_000_000
MAX_SHORT_SIDE = 2048
PAGE_LENGTH = 4096
MAX_SECONDS = 15
# Models' APIs refuse an image of over 5 MB in base64. Even noise fits at the last of these sides.
MAX_MODEL_BYTES, MODEL_SIDES = 3_500_000, (1568, 900)

# `colours` ignores the transparency, and `alpha` shows nothing else.
Layer = Literal["colours", "alpha"]

# A page of thumbnails would otherwise start a decoder for each at once, each with its own allowance.
_decoder_slots = threading.BoundedSemaphore(2)


class Transparency(Enum):
    NONE = "none"
    PLAIN = "plain"
    HIDING = "hiding"
    UNKNOWN = "unknown"


TRANSPARENCY_WARNINGS = {
    Transparency.HIDING: "Transparency hides some of the image's content.",
    Transparency.UNKNOWN: "The image could not be decoded to check what its transparency hides.",
}


def page_count(image: Structure) -> int:
    """A long image is cut into pages, since shrinking it to fit one would leave nothing to read."""
    short, long = sorted((image.width, image.height))
    return max(1, math.ceil(long * MAX_SHORT_SIDE / max(short, MAX_SHORT_SIDE) / PAGE_LENGTH))


def render_image(file: IO[bytes], *, page: int | None = None, layer: Layer | None = None) -> bytes | None:
    """One page of the first frame, or all of it scaled to fit one, as a new PNG with no metadata."""
    form = media.identify(read_at(file, 0, 512))[0]
    if form.family is not media.Family.IMAGE:
        return None
    data = read_at(file, 0, MAX_IMAGE_BYTES + 1)
    pages = page_count(image_structure(form, data)) if page else 1
    if len(data) > MAX_IMAGE_BYTES or (page or 1) > pages:
        return None
    png = _decode(data, layer or "picture", page or 1, pages, MAX_SHORT_SIDE, PAGE_LENGTH)
    return png if media.identify(png)[0].media_type == "image/png" else None


def fit_for_model(data: bytes) -> bytes | None:
    """The first frame as a new PNG that a model can take."""
    for side in MODEL_SIDES:
        if len(png := _decode(data, "picture", 1, 1, side, side)) <= MAX_MODEL_BYTES:
            return png if media.identify(png)[0].media_type == "image/png" else None
    return None


def transparency_of(file: IO[bytes], size: int) -> Transparency:
    answer = _decode(read_at(file, 0, size), "examine") if size <= MAX_IMAGE_BYTES else b""
    return next((each for each in Transparency if answer == each.value.encode()), Transparency.UNKNOWN)


def _decode(data: bytes, *arguments: object) -> bytes:
    return _run_child("reencode", data, MAX_PIXELS, *arguments)


def sanitize_html(html: bytes) -> bytes:
    return _run_child("sanitize_html", html)


def _run_child(module: str, data: bytes, *arguments: object) -> bytes:
    """The child's output, which is empty if it failed."""
    if not _decoder_slots.acquire(timeout=MAX_SECONDS):
        return b""
    try:
        return subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}.{module}", *map(str, arguments)],
            input=data,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=python_child.environment(),
            cwd="/",
            timeout=MAX_SECONDS,
            check=True,
        ).stdout
    except (subprocess.SubprocessError, OSError):
        return b""
    finally:
        _decoder_slots.release()
