import io
import random
import unicodedata
import zipfile

from console.common.file_names import RENAMED_LIST, zip_names
from tests.client import refusal
from tests.review.test_reviews import publish


def unzipped(response):
    archive = zipfile.ZipFile(io.BytesIO(response.raise_for_status().content))
    return {entry.filename: archive.read(entry).decode() for entry in archive.infolist()}


def test_a_safe_name_is_kept_and_the_other_is_numbered_before_its_extension():
    assert zip_names(["a:b.csv", "a_b.csv", "a_b (2).csv", "d", "d/x", "nul.txt", RENAMED_LIST]) == {
        "a:b.csv": "a_b (3).csv",
        "a_b.csv": "a_b.csv",
        "a_b (2).csv": "a_b (2).csv",
        "d": "d",
        "d/x": "d (2)/x",
        "nul.txt": "_nul.txt",
        RENAMED_LIST: "RENAMED-BY-STOCKADE (2).txt",
    }


def test_no_file_takes_the_place_of_another_or_of_a_folder():
    chance = random.Random(1)
    pieces = ["a", "A", ":", "_", "é", "e\u0301", ".", " ", " (2)", "\\", "\n", "\\n", "é" * 127]
    for _ in range(200):
        paths = {
            "/".join(
                "".join(chance.choices(pieces, k=chance.randint(1, 2))) for _ in range(chance.randint(1, 3))
            )
            for _ in range(60)
        }
        names = [name.split("/") for name in zip_names(list(paths)).values()]
        assert all(len(part.encode()) <= 255 and part.strip(".") for name in names for part in name)
        files = {
            tuple(unicodedata.normalize("NFC", part).lower().rstrip(". ") for part in name) for name in names
        }
        assert len(files) == len(paths)
        assert not files & {file[:depth] for file in files for depth in range(len(file))}


def test_a_sessions_zip_has_the_newest_approved_version_of_each_path(stack, owner, session, reviewer):
    address = f"{session.path}/artifacts/content"
    first = publish(session, "for name in a:b a_b kept new out withdrawn; do printf $name > $name; done")
    assert refusal(owner.get(address)) == (403, "not_approved")
    reviewer.review("approve", *first).raise_for_status()
    _, new, inner = publish(session, "printf 2 | tee kept > new; rm out; mkdir out; printf x > out/x")
    reviewer.review("approve", new, inner).raise_for_status()
    reviewer.review("withdraw", first[-1]).raise_for_status()

    files = unzipped(owner.get(address))
    assert files == unzipped(reviewer.get(address))
    assert [line.split("\t") for line in files.pop(RENAMED_LIST).splitlines()[1:]] == [
        ["a_b (2)", "a:b", next(each["id"] for each in first if each["path"] == "a:b")],
        ["out (2)/x", "out/x", inner["id"]],
    ]
    assert files == {
        "a_b": "a_b",
        "a_b (2)": "a:b",
        "kept": "kept",
        "new": "2",
        "out": "out",
        "out (2)/x": "x",
    }
    assert stack.member(owner.tenant).get(address).status_code == 404
    assert len(session.events("artifact_downloaded")) == 2 * len(files)
