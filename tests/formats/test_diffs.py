import random

import pytest

from sessions.formats.inspection import diffs
from tests.formats.support import compare, image, notes


def test_a_change_comes_with_its_context():
    old = "".join(f"{n}\n" for n in range(1, 21))
    result = compare(old, old.replace("10\n", "ten\u202e\n").encode("utf-16"))
    assert [tuple(line.values()) for line in result["lines"]] == [
        ("gap", "6 unchanged lines", None, None),
        *(("same", str(n), n, n) for n in (7, 8, 9)),
        ("removed", "10", 10, None),
        ("added", "ten\\u202e", None, 10),
        *(("same", str(n), n, n) for n in (11, 12, 13)),
        ("gap", "7 unchanged lines", None, None),
    ]
    assert "from UTF-8 to UTF-16" in notes(result)


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("a\n", "a\n", "identical"),
        ("a\nb\n", "a\r\nb\r\n", "from LF to CRLF"),
        ("é\n", "é\n".encode("cp1252"), "only line ends or encoding"),
        ("a\n", "a", "after its last line"),
        ("a\n", image(), "not both text"),
        ("a\n", "a" * (diffs.MAX_BYTES + 1), "not compared"),
        ("a\n", "\n" * (diffs.MAX_LINES + 1), "not compared"),
    ],
    ids=range(7),
)
def test_a_diff_without_lines_says_why(old, new, note):
    result = compare(old, new)
    assert result["lines"] == []
    assert note in notes(result)


def test_a_diff_says_where_it_is_cut():
    assert "past the cut" in notes(compare("x" * 2000 + "a", "x" * 2000 + "b"))
    long = compare("", "a\n" * 3000)
    assert len(long["lines"]) == diffs.MAX_SHOWN_LINES
    assert "does not show" in notes(long)


def test_a_diff_gives_up_matching_when_its_work_is_spent():
    lines = [f"{n % 120}\n" for n in range(60_000)]
    assert "too long to match" in notes(compare("".join(lines), "".join(reversed(lines))))


@pytest.mark.parametrize("work", [0, 150, diffs.MAX_COMPARISONS])
def test_the_lines_always_turn_the_old_text_into_the_new(monkeypatch, work):
    monkeypatch.setattr(diffs, "MAX_COMPARISONS", work)
    chance = random.Random(work)
    for _ in range(200):
        old = chance.choices("abcdefg", k=chance.randrange(40))
        new = [
            chance.choice("abx") if chance.random() < 0.1 else line for line in old if chance.random() < 0.9
        ]
        new.insert(chance.randint(0, len(new)), "new")
        rebuilt, at = [], 0
        for line in compare("\n".join(old), "\n".join(new))["lines"]:
            if line["kind"] == "gap":
                count = int(line["text"].split()[0])
                rebuilt += old[at : at + count]
                at += count
                continue
            if line["kind"] != "added":
                at += 1
                assert (line["old_line"], line["text"]) == (at, old[at - 1])
            if line["kind"] != "removed":
                rebuilt.append(line["text"])
                assert line["new_line"] == len(rebuilt)
        assert (rebuilt, at) == (new, len(old))
