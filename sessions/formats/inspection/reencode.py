"""The child of `render_image`: an image on standard input, a PNG of its pixels on standard output."""

import io
import resource
import sys

from PIL import Image, ImageOps

LIMITS = {
    resource.RLIMIT_AS: 1024**3,
    resource.RLIMIT_CPU: 10,
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_FSIZE: 0,
    resource.RLIMIT_NPROC: 0,
}


def main(max_pixels: int, max_side: int) -> None:
    for limit, value in LIMITS.items():
        resource.setrlimit(limit, (value, value))
    source = io.BytesIO(sys.stdin.buffer.read())
    image: Image.Image = Image.open(source, formats=["PNG", "JPEG", "GIF", "WEBP", "BMP"])
    if image.width * image.height > max_pixels:
        sys.exit(1)
    image.draft(None, (max_side, max_side))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        # Converting 16-bit grey clips it, which turns nearly every pixel white.
        image = image.point(lambda value: value / 256)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((max_side, max_side))
    Image.frombytes(image.mode, image.size, image.tobytes()).save(sys.stdout.buffer, "PNG", compress_level=3)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
