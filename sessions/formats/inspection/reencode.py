"""The child of `rendering`: an image on standard input; a PNG, or a word for its transparency, on output."""

import functools
import importlib
import io
import math
import os
import resource
import sys

from PIL import Image, ImageChops, ImageOps

from runtimes.terminal.confinement import drop_privileges, restrict_system_calls

MAX_MEMORY_BYTES, MAX_CPU_SECONDS = 1024**3, 10
# Pillow loads each at its first use, when this process can no longer open a file.
_FORMATS = ("Bmp", "Gif", "Jpeg", "Mpo", "Png", "Ppm", "Tiff", "WebP")
MODULES = ("copy", "encodings.ascii", "encodings.latin_1", *(f"PIL.{name}ImagePlugin" for name in _FORMATS))
PAGE_OVERLAP = 64
# An alpha of up to 5% leaves next to nothing to see.
FAINT = 12
# Smoothing disturbs the colours this near a visible pixel, and WebP's compression does so in whole blocks.
EDGE_MARGIN, WEBP_EDGE_MARGIN = 4, 16
SHADOW_MARGIN = 16
MIN_CONTRAST = 16
MIN_EDGE_PIXELS = 16
# On a straight scale an alpha of 1 would look like one of 0.
ALPHA_GREYS = [255, *(round(160 * (1 - math.log(alpha, 255))) for alpha in range(1, 256))]


def load(data: bytes, max_pixels: int, draft_side: int | None = None) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF", "WEBP", "BMP"])
    if image.width * image.height > max_pixels:
        sys.exit(1)
    if draft_side:
        image.draft(None, (draft_side, draft_side))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        # Converting 16-bit grey clips it, which turns nearly every pixel white.
        image = image.point(lambda value: value / 256)
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def alpha_of(image: Image.Image) -> Image.Image:
    return image.getchannel("A") if image.mode == "RGBA" else Image.new("L", image.size, 255)


def render(
    image: Image.Image, layer: str, page: int, pages: int, short_side: int, length: int
) -> Image.Image:
    tall, long = image.height > image.width, max(image.size)
    start, end = long * (page - 1) // pages, min(long, long * page // pages + PAGE_OVERLAP)
    image = image.crop((0, start, image.width, end) if tall else (start, 0, end, image.height))
    # Before scaling, which erases the colour of transparent pixels.
    if layer == "colours":
        image = image.convert("RGB")
    elif layer == "alpha":
        image = alpha_of(image).point(ALPHA_GREYS)
    length += PAGE_OVERLAP * (pages > 1)
    image.thumbnail((short_side, length) if tall else (length, short_side))
    return Image.frombytes(image.mode, image.size, image.tobytes())


def within(band: Image.Image, low: int, high: int) -> Image.Image:
    return band.point([255 * (low <= value <= high) for value in range(256)])


def local_maximum(band: Image.Image, radius: int) -> Image.Image:
    """Like `MaxFilter`, whose time grows with the square of the radius. This takes a power of two."""
    width, height = band.size
    for step in (1, *(2**power for power in range(radius.bit_length() - 1))):
        for x, y in ((step, 0), (-step, 0), (0, step), (0, -step)):
            band = ImageChops.lighter(band, band.crop((x, y, width + x, height + y)))
    return band


def contrast(*bands: Image.Image) -> Image.Image:
    """How much each pixel differs, in any band, from the one to its left or above it."""
    width, height = bands[0].size
    most = Image.new("L", (width, height))
    for band in bands:
        for offset in ((1, 0), (0, 1)):
            moved = band.copy()
            moved.paste(band, offset)
            most = ImageChops.lighter(most, ImageChops.difference(band, moved))
    return most


def overlap(*masks: Image.Image) -> bool:
    return functools.reduce(ImageChops.darker, masks).histogram()[255] >= MIN_EDGE_PIXELS


def examine(image: Image.Image, margin: int) -> str:
    """`hiding` if there are outlines that the transparency keeps from being seen."""
    alpha = alpha_of(image)
    if not any(alpha.histogram()[:255]):
        return "none"
    colour_edges = within(contrast(*image.split()[:3]), MIN_CONTRAST, 255)
    on_white = Image.new("L", image.size, 255)
    on_white.paste(image.convert("L"), mask=alpha)
    looks_blank = not any(on_white.histogram()[: 255 - FAINT])
    alpha_steps, nearby = contrast(alpha), local_maximum(alpha, SHADOW_MARGIN)
    hiding = (
        (looks_blank and (overlap(colour_edges) or overlap(within(alpha_steps, 1, 255))))
        # Colours under transparent pixels. Where the alpha changes too, it is the rim of a shadow.
        or overlap(colour_edges, within(alpha_steps, 0, 0), within(local_maximum(alpha, margin), 0, FAINT))
        # Shapes drawn in faint alpha. A shadow always has stronger alpha nearby.
        or overlap(
            within(alpha_steps, 1, 255),
            within(alpha, 1, FAINT),
            within(ImageChops.difference(alpha, nearby), 0, 0),
        )
    )
    return "hiding" if hiding else "plain"


def main(max_pixels: str, task: str, *numbers: str) -> None:
    for name in MODULES:
        importlib.import_module(name)
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    drop_privileges(MAX_MEMORY_BYTES)
    restrict_system_calls()
    data = sys.stdin.buffer.read()
    if task == "examine":
        margin = WEBP_EDGE_MARGIN if data.startswith(b"RIFF") else EDGE_MARGIN
        sys.stdout.write(examine(load(data, int(max_pixels)), margin))
        return
    page, pages, short_side, length = map(int, numbers)
    image = render(load(data, int(max_pixels), short_side), task, page, pages, short_side, length)
    image.save(sys.stdout.buffer, "PNG", compress_level=3)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    # Python's own exit makes system calls that are no longer allowed.
    os._exit(0)
