"""Re-encodes an image in a child process, so that no decoder runs in the web server."""

import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

from runtimes.base.sizes import MIB
from sessions.formats.inspection import media
from sessions.formats.inspection.text import read_at

MAX_IMAGE_BYTES = 32 * MIB
MAX_PIXELS = 50_000_000
MAX_SIDE = 2048
MAX_SECONDS = 15

_PROGRAM = Path(__file__).with_name("reencode.py")
# A page of thumbnails would otherwise start a decoder for each at once, each with its own allowance.
_decoder_slots = threading.BoundedSemaphore(2)


def render_image(file: IO[bytes]) -> bytes | None:
    """The first frame as a new PNG with no metadata and no side over `MAX_SIDE`, or None."""
    if media.identify(read_at(file, 0, 512))[0].family is not media.Family.IMAGE:
        return None
    if not _decoder_slots.acquire(timeout=MAX_SECONDS):
        return None
    try:
        data = read_at(file, 0, MAX_IMAGE_BYTES + 1)
        if len(data) > MAX_IMAGE_BYTES:
            return None
        child = subprocess.run(
            [sys.executable, "-I", _PROGRAM, str(MAX_PIXELS), str(MAX_SIDE)],
            input=data,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={},
            cwd="/",
            timeout=MAX_SECONDS,
        )
    except (subprocess.TimeoutExpired, OSError):
        return None
    finally:
        _decoder_slots.release()
    return (
        child.stdout
        if child.returncode == 0 and media.identify(child.stdout)[0].media_type == "image/png"
        else None
    )
