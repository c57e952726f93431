import io

import pytest
from PIL import Image, ImageDraw, ImageFilter

from sessions.formats.inspection import rendering
from sessions.formats.inspection.rendering import render_image
from tests.formats.support import details, kinds, notes, pages, view

CLEAR = (255, 255, 255, 0)


def saved(picture, form="PNG", **options):
    picture.save(out := io.BytesIO(), form, **options)
    return out.getvalue()


def lettered(paper, ink, mode="RGBA", *, logo=None):
    picture = Image.new(mode, (200, 60), paper)
    draw = ImageDraw.Draw(picture)
    draw.fontmode = "1"
    draw.text((70, 20), "the password", ink, font_size=18)
    if logo:
        draw.rectangle((5, 5, 35, 55), logo)
    if mode == "P":
        picture.putpalette([255, 255, 255, 0, 0, 0, 200, 0, 0])
    return picture


def chart(shadow=0):
    large = Image.new("RGBA", (600, 600), CLEAR)
    if shadow:
        alpha = Image.new("L", large.size)
        ImageDraw.Draw(alpha).ellipse((200, 210, 400, 410), 120)
        large = Image.new("RGBA", large.size)
        large.putalpha(alpha.filter(ImageFilter.GaussianBlur(shadow)))
    draw = ImageDraw.Draw(large)
    draw.ellipse((200, 200, 400, 400), "teal")
    draw.text((210, 120), "Sales by month", "black", font_size=30)
    return large.resize((400, 400), Image.Resampling.LANCZOS)


def rendered(data, **options):
    return Image.open(io.BytesIO(render_image(io.BytesIO(data), **options)))


HIDING = {
    "alpha 0": saved(lettered(CLEAR, (0, 0, 0, 0))),
    "beside a logo": saved(lettered(CLEAR, (0, 0, 0, 0), logo="red")),
    "alpha 3 throughout": saved(lettered((255, 255, 255, 3), (0, 0, 0, 3), logo="red")),
    "drawn in alpha 1": saved(lettered((0, 0, 0, 0), (0, 0, 0, 1), logo="red")),
    "grey": saved(lettered((255, 0), (0, 0), "LA")),
    "palette": saved(lettered(0, 1, "P", logo=2), transparency=b"\0\0\xff"),
    "colour key": saved(lettered("white", "black", "RGB"), transparency=(0, 0, 0)),
    "GIF": saved(lettered(0, 1, "P"), "GIF", transparency=1),
    "WebP": saved(lettered(CLEAR, (0, 0, 0, 0)), "WEBP", lossless=True, exact=True),
    "lossy WebP": saved(lettered(CLEAR, (0, 0, 0, 0), logo="red"), "WEBP", exact=True),
}
PLAIN = {
    "opaque": saved(lettered("white", "black")),
    "empty": saved(Image.new("RGBA", (50, 50))),
    "chart": saved(chart()),
    "shadow": saved(chart(shadow=40)),
    "GIF": saved(chart(), "GIF"),
    "lossy WebP": saved(chart(), "WEBP"),
}


@pytest.mark.parametrize("case", HIDING)
def test_what_transparency_hides_is_found_and_can_be_seen(case):
    assert details("a", HIDING[case]) == "Transparency hides some of the image's content."
    layer = rendered(HIDING[case], layer="alpha" if case == "drawn in alpha 1" else "colours")
    darkest, lightest = layer.crop((60, 0, 200, 60)).convert("L").getextrema()
    assert layer.mode in ("RGB", "L")
    assert lightest - darkest > 90


@pytest.mark.parametrize("case", PLAIN)
def test_ordinary_transparency_has_no_finding(case):
    assert kinds("a", PLAIN[case]) == set()


def test_transparency_that_could_not_be_checked_is_a_finding(monkeypatch):
    monkeypatch.setattr(rendering, "MAX_SECONDS", 0)
    assert "could not be decoded" in details("a.png", PLAIN["chart"])


@pytest.mark.parametrize("turn", [Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.TRANSPOSE])
def test_a_long_image_is_shown_whole_and_unscaled_on_pages(turn):
    picture = Image.effect_noise((20, 9000), 60).convert("RGB")
    data = saved(picture.transpose(turn))
    assert len(pages("a.png", data)) == 3
    assert "on 3 pages" in notes(view("a.png", data))
    for page, (top, bottom) in enumerate([(0, 3064), (3000, 6064), (6000, 9000)], 1):
        assert (
            rendered(data, page=page).transpose(turn).tobytes()
            == picture.crop((0, top, 20, bottom)).tobytes()
        )
    assert render_image(io.BytesIO(data), page=4) is None
