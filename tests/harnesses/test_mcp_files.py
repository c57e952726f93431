"""The tools that edit, search and read files, with the official client."""

import asyncio
import io
import random
import re
from functools import partial

from PIL import Image, PngImagePlugin

from runtimes.base import replacing
from tests.harnesses.test_mcp import inside_marks, tools_of


def with_tools(owner, session, story):
    async def connected():
        async with tools_of(owner) as call:
            await story(partial(call, session=session.id), lambda: call.images)

    asyncio.run(connected())


def put(session, path, content):
    session.request("PUT", f"/files?path={path}", content=content).raise_for_status()


def test_a_replacement_changes_only_its_matches_whatever_the_line_endings():
    rng = random.Random(1)

    def text(most, *pieces):
        return b"".join(rng.choices([b"a", b"b", b"\n", *pieces], k=rng.randint(0, most)))

    for _ in range(3000):
        data, old, new = text(30, b"\r\n", b"\xff", b"\rb"), text(3) or b"a", text(3)
        regex = re.compile(old.replace(b"\n", rb"\r?\n"))

        def in_the_style_of_its_line(found, data=data, new=new):
            endings = [*re.findall(rb"\r?\n", data[: found.start()])[-1:], b"\n"]
            return new.replace(b"\n", (re.findall(rb"\r?\n", data[found.start() :]) or endings)[0])

        expected, matches = regex.subn(in_the_style_of_its_line, data)
        assert replacing.replace(data, old, new) == expected, (data, old, new)
        assert replacing.count_matches(data, old)[0] == matches


def test_a_model_edits_files_in_a_reviewed_tenant(stack):
    owner = stack.member(stack.tenant(exports="reviewed"))
    session = owner.session()
    session.sh(
        r"""printf 'caf\xe9\r\none\r\ntwo\r\naaa two' > run.bat; chmod 750 run.bat; ln -s run.bat link
        seq -f 'n%g;' 8 > list; truncate -s 17M big"""
    )
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "PNG")
    put(session, "chart.txt", png.getvalue())

    async def story(call, images):
        edit = partial(call, "edit_file", path="link")
        done = await edit(old_text="one\ntwo", new_text="1\né\ntwo")
        assert done == "Replaced 1 match, on line 2. The file has 25 bytes."
        for old, new, path, told in [
            ("two", "2", "link", "occurs 2 times, first on line 4"),
            ("aa", "b", "link", "several_matches"),
            ("three", "3", "link", "no_match"),
            ("", "3", "link", "It is empty"),
            ("a\r\n", "a\n", "link", "the same as old_text"),
            ("a", "b", "absent", "file_not_found"),
            ("a", "b", ".", "is_a_directory"),
            ("a", "b", "big", "at most 16,777,216 bytes"),
            ("root:x:0", "b", "/etc/passwd", "permission_denied"),
        ]:
            refused = await edit(fails=True, path=path, old_text=old, new_text=new)
            assert (told in refused, "caf" in refused) == (True, False), refused
        assert "2 matches" in await edit(old_text="two", new_text="2", replace_all=True)
        await asyncio.gather(*(edit(path="list", old_text=f"n{n};\n", new_text=f"{n}") for n in range(1, 9)))

        assert "withheld" in await call("read_file", path="chart.txt")
        assert images() == []

    with_tools(owner, session, story)
    checks = r"printf 'caf\xe9\r\n1\r\né\r\n2\r\naaa 2' | cmp - run.bat && stat -c %a run.bat && cat list"
    assert session.sh(f"test -L link && {checks}").split() == ["750", "12345678"]
    kinds = [each["kind"] for each in session.ok("GET", "/events?limit=100")["items"]]
    assert (kinds.count("file_edited"), kinds.count("file_downloaded")) == (10, 0)


def test_a_model_searches_and_reads_long_files_and_images(owner, session):
    session.sh(
        r"""mkdir -p app/{src/deep,build,node_modules}; cd app; git init -q; echo build > .gitignore
        printf 'one\r\nNeedle 12\r\nthree\r\nfour\r\n' > src/a.py; printf 'needle \e[2J\xff' > src/deep/b.js
        echo needle | tee build/c.py node_modules/d.py; printf 'needle\0' > e.bin; mkfifo pipe; ln -s .. up
        cd ..; seq 200000 > long; python3 -c 'print("x" + "é" * 20000 + "pin" + "y" * 999, end="")' > wide"""
    )
    (notes := PngImagePlugin.PngInfo()).add_text("Comment", "hidden words")
    Image.new("RGB", (3136, 100), "red").save(png := io.BytesIO(), "PNG", pnginfo=notes)
    put(session, "shot", png.getvalue())
    put(session, "cut.png", png.getvalue()[:200])

    async def story(call, images):
        async def found(**arguments):
            return inside_marks(await call("search", **arguments)).split("\n")

        assert await found(pattern="needle", ignore_case=True) == [
            "app/src/a.py:2:Needle 12",
            "app/src/deep/b.js:1:needle \\x1b[2J\ufffd",
        ]
        assert await found(pattern=r"\d+$", glob="app/**/*.{py,js}", context_lines=1) == [
            "app/src/a.py-1-one",
            "app/src/a.py:2:Needle 12",
            "app/src/a.py-3-three",
        ]
        assert await found(glob="*.py", path="app/build") == ["7 app/build/c.py"]
        assert re.fullmatch("wide:1:…é{100}piny{197}…", *await found(pattern="pin", path="wide"))
        many = await call("search", pattern="7", path="long", limit=2)
        assert ("There are more" in many, inside_marks(many)) == (True, "long:7:7\nlong:17:17")
        assert "not a regular expression" in await call("search", fails=True, pattern="'(\n")

        middle = await call("read_file", path="long", first_line=100_000, lines=2)
        assert middle.startswith("It has 1288895 bytes. These are lines 100000 to 100001. Read on with first")
        assert inside_marks(middle) == "100000\n100001"
        page = await call("read_file", path="long")
        last = int(inside_marks(page).rpartition("\n")[2])
        assert (inside_marks(page).split(), f"first_line={last + 1}." in page) == (
            [str(n + 1) for n in range(last)],
            True,
        )
        assert "ends on line 200001" in await call("read_file", fails=True, path="long", first_line=300_000)
        start = await call("read_file", path="wide")
        rest = await call("read_file", path="wide", offset=int(re.search(r"offset=(\d+)", start)[1]))
        assert inside_marks(start) + inside_marks(rest) == "x" + "é" * 20000 + "pin" + "y" * 999
        assert "That is the end." in rest

        assert "3136 by 100 pixels" in await call("read_file", path="shot")
        (shown,) = images()
        picture = Image.open(io.BytesIO(shown))
        assert (picture.size, picture.getpixel((0, 0)), b"hidden" in shown) == (
            (1568, 50),
            (255, 0, 0),
            False,
        )
        assert "image_unreadable" in await call("read_file", fails=True, path="cut.png")

    with_tools(owner, session, story)
