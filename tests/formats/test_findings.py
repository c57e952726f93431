import json
import random
import string
import struct
import zlib

import pytest
from PIL.PngImagePlugin import PngInfo

from sessions.formats.encoding import SAMPLE_BYTES
from sessions.formats.inspection.findings import MAX_FINDINGS, SCAN_BYTES
from tests.content.support import zip_with_raw_name
from tests.formats.support import (
    IMAGE_FORMATS,
    SAVED_TEXTS,
    animation,
    details,
    image,
    kinds,
    noise,
    report,
    tarred,
    zipped,
)

PLACEHOLDER = "stockade_" + noise(32, "0123456789abcdef")
TOKEN = "ghp_" + noise(36)
ORDINARY = {
    "empty.png": "",
    "report.md": "# Totals\r\n\r\nSee https://example.com:8443/a@b, or write to ann@example.com.\r\n",
    "report.csv": "account,total,phone,note\nA-1,-12.50,+1 (555) 010-0100,- paid\nB,-1e-5,-,@ann\nC,-$4.00,-5%,a=b\n",
    "german.csv": "Konto;Betrag\nMüller;-1.234,56\nÖl;-3,5 EUR\n".encode("cp1252"),
    "excel.tsv": "a\tb\r\n1\t-2\r\n".encode("utf-16"),
    "old-mac.csv": "a,b\r1,2\r",
    "marked.txt": "\ufeffhello\n",
    "people.txt": "👩\u200d💻 ❤\ufe0f 1\ufe0f\u20e3 می\u200cشود שלום 日本語\n\f\n",
    "client.py": 'api_key = os.environ["API_KEY"]\ntoken = response.access_token_v2\npage = "<html><script>"\n',
    "names.py": 'SECRET_NAME = "prod-database-password-2"\npassword_hasher = PBKDF2PasswordHasher\n',
    "data.json": json.dumps({"sha256": noise(64, "0123456789abcdef"), "key": noise(30), "author": noise(20)}),
    "session.env": f"API_KEY={PLACEHOLDER}\nURL=https://x:{PLACEHOLDER}@example.com\nAuthorization: Bearer {PLACEHOLDER}",
    "compose.yml": "url: postgres://app:${PASSWORD}@example.com/db\ntoken: ghp_" + "x" * 36,
    "package.json": '{"scripts": {"test": "jest", "build": "tsc"}}',
    "pyproject.toml": '[build-system]\nbuild-backend = "hatchling.build"\n',
    ".git/config": '[core]\n\tbare = false\n\tfsmonitor = false\n[remote "origin"]\n\turl = https://example.com/a\n',
    "src/hooks/useThing.js": "export const useThing = () => 1;\n",
    "results.xml": '<?xml version="1.0"?><testsuite/>',
    "lib.rs": "#![no_std]\n",
    **{f"{encoding}.csv": text.encode(encoding) for encoding, text in SAVED_TEXTS.items()},
    "cars.csv": "BMW,MZ\n1,2\n",
    **{f"chart.{form.lower()}": image(form) for form in IMAGE_FORMATS},
}


@pytest.mark.parametrize("path", ORDINARY)
def test_ordinary_files_give_no_finding(path):
    assert report(path, ORDINARY[path]).findings == []


SECRETS = {
    "AWS": "AKIA" + noise(16, string.ascii_uppercase),
    "GitHub": TOKEN,
    "GitLab": "glpat-" + noise(20),
    "Anthropic": "sk-ant-api03-" + noise(90),
    "OpenAI": "sk-proj-" + noise(60),
    "Stripe": "sk_live_" + noise(24),
    "Slack": "xoxb-1" + noise(40),
    "Google": "AIza" + noise(35),
    "Web Token": f"eyJ{noise(20)}.eyJ{noise(30)}.{noise(43)}",
    "private key": "-----BEGIN OPENSSH " + "PRIVATE KEY-----",
    "URL": f"postgres://app:{noise(9)}@example.com/db",
    "random value": f'DB_PASSWORD = "{noise(24)}"',
    "long random": json.dumps({"apiKey": noise(32, "0123456789abcdef")}),
    "secret's name": f"Authorization: Bearer {noise(40)}",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16be", "utf-32"])
@pytest.mark.parametrize("sort", SECRETS)
def test_a_secret_is_named_by_line_and_sort_but_never_quoted(sort, encoding):
    [finding] = report("notes.txt", f"İİİ one\r\ntwo\r\n{SECRETS[sort]}\r\n".encode(encoding)).findings
    assert finding.kind == "secret"
    assert finding.detail.startswith("Line 3 ")
    assert sort in finding.detail
    assert SECRETS[sort][-12:-4] not in finding.detail


@pytest.mark.parametrize(
    "content",
    [
        b"\xff\xfe" + TOKEN.encode(),
        b"plain\n" * 2000 + TOKEN.encode("utf-16le"),
        b"\0\1\2\3" * 9 + TOKEN.encode(),
        json.dumps({"output": f"one\n{TOKEN}"}),
        zipped({TOKEN: b""}),
    ],
    ids=["false mark", "appended UTF-16", "binary", "JSON string", "name in an archive"],
)
def test_a_disguised_secret_is_found(content):
    assert "secret" in kinds("file", content)
    assert TOKEN[4:20] not in details("file", content)


@pytest.mark.parametrize("encoding", [*SAVED_TEXTS, "utf-8-sig", "utf-16", "utf-32", "utf-32-be"])
def test_no_guess_of_the_encoding_hides_a_secret(encoding):
    chance = random.Random(encoding)
    disguises = [b"", b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"+/v8", b"\0", b"plain\n" * 1000]
    disguises += [b'<meta charset="%s">' % name for name in (b"shift_jis", b"utf-16", b"utf-7", b"cp037")]
    for sort, secret in SECRETS.items():
        for head in disguises:
            text = SAVED_TEXTS.get(encoding, SAVED_TEXTS["cp932"]) * chance.choice([1, 20])
            at = chance.randint(0, len(text))
            content = f"{text[:at]} {secret}\n{text[at:]}".encode(encoding)
            assert sort in details("file", head + content + chance.choice([b"", b"\x81"])), (sort, head)


def test_a_lead_byte_hides_neither_a_secret_nor_a_script():
    japanese = "日本語のテキストです。".encode("cp932") * 9
    assert "GitHub" in details("a.txt", japanese + b"\x83" + TOKEN.encode())
    # Read as Shift JIS, the backslash is half of a letter, and the string ends at the quote after it.
    manifest = b'{"a": "' + japanese + b'\x83\\", ", "scripts": {"install": "x"}}'
    assert "scripts by itself: install" in details("package.json", manifest)


def png_with_compressed_text():
    info = PngInfo()
    info.add_text("Comment", "unseen", zip=True)
    return image(pnginfo=info)


CASES = [
    ("executable", "tool", b"\x7fELF\2\1\1" + bytes(60)),
    ("executable", "tool.exe", b"MZ\x90\0" + bytes(60)),
    ("executable", "tool", b"\xcf\xfa\xed\xfe" + bytes(60)),
    ("executable", "tool.wasm", b"\0asm\1\0\0\0"),
    ("executable", "tool", "#!/bin/sh\n"),
    ("executable", "tool.BAT. ", "dir\r\n"),
    ("type_mismatch", "chart.png", "words"),
    ("type_mismatch", "chart.jpg", image()),
    ("type_mismatch", "report.csv", image()),
    ("markup", "page.html", "words"),
    ("markup", "page.txt", "\n <!DOCTYPE html><p>"),
    ("markup", "logo", '<?xml version="1.0"?><!-- a --><svg></svg>'),
    ("markup", "notes.md", "# Notes\n<script>1</script>"),
    ("hidden_characters", "a.py", "x = 1  # \u202e\n"),
    ("hidden_characters", "a.txt", "safe\rrm -rf\nnext\n"),
    ("hidden_characters", "a.log", "\x1b[8mconcealed\n"),
    ("hidden_characters", "a.txt", "tag\U000e0041\n"),
    ("hidden_characters", "a.txt", "é" + "\ufe0f\u200d" * 4),
    ("hidden_characters", "a.py", "x = 1  # \u202e caf".encode() + b"\xe9\n"),
    ("hidden_characters", "a.txt", "tag\U000e0041 caf".encode() + b"\xe9\n"),
    ("hidden_characters", "a\u202etxt.sh", "words"),
    ("hidden_characters", "a\nb", "words"),
    ("hidden_characters", "a\udcff", "words"),
    ("git_hook", "repo/.git/hooks/pre-commit", "make"),
    ("git_hook", "bare/hooks/post-receive", "make"),
    ("git_hook", ".husky/pre-push", "make"),
    ("git_hook", ".GIT/config", "[core]\n\tfsMonitor = ./run\n"),
    ("git_hook", ".git/config", "[core] pager = ./run\n"),
    ("git_hook", "bare/config", '[alias]\nst = "!./run"\n'),
    ("git_hook", ".gitconfig", "[include]\npath = other\n"),
    ("package_script", "web/package.json", '{"scripts": {"post\\u0069nstall": "node x"}}'),
    ("package_script", "package.json", "[" * 5000),
    ("package_script", "setup.py", "pass"),
    ("package_script", "a.pth", "import os"),
    ("package_script", "pyproject.toml", '[build-system]\nbackend-path = ["."]'),
    ("package_script", "pyproject.toml", "[tool.hatch.build.targets.wheel.hooks.custom]"),
    ("package_script", ".github/workflows/ci.yml", "on: push"),
    ("archive", "a.zip", zipped({"a": b"1"})),
    ("archive", "a.7z", b"7z\xbc\xaf\x27\x1c"),
    ("hidden_data", "a.png", png_with_compressed_text()),
    ("hidden_data", "a.png", image()[:-20]),
    *(("hidden_data", "picture", image(form) + b"extra") for form in IMAGE_FORMATS),
    *(("hidden_data", "picture", animation(form)) for form in ("PNG", "GIF", "WEBP")),
    ("opaque", "data.bin", bytes(range(256))),
    ("opaque", "paper.pdf", "%PDF-1.7\n"),
    ("opaque", "a.txt", "é".encode() * SAMPLE_BYTES + b"\xff."),
    ("unscanned", "long.txt", "a line\n" * (SCAN_BYTES // 7 + 1)),
    ("unscanned", "near.txt", f"token={'a' * 20}\n" * 6000),
    ("unscanned", "cell.csv", f'a,b\n"{"x" * 200_000}",=1\n'),
]


@pytest.mark.parametrize(("kind", "path", "content"), CASES, ids=[f"{i}-{c[0]}" for i, c in enumerate(CASES)])
def test_each_kind(kind, path, content):
    assert kinds(path, content) == {kind}


def test_the_mode_bit_is_a_finding():
    assert kinds("a.txt", "words", executable=True) == {"executable"}


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "cell",
    [
        "=1+1",
        '"=HYPERLINK(""https://example.com"")"',
        "@SUM(A1)",
        "-2+3",
        "+A1",
        " =A1",
        '"-1,5+A1"',
        "-1.5*A1",
    ],
)
def test_a_formula_is_named_by_row_and_column(cell, delimiter):
    content = f"a{delimiter}b\n-1{delimiter}-2\nx{delimiter}{cell}\n"
    assert details("a.csv", content) == "A spreadsheet may run row 3, column 2 as a formula."


def test_a_formula_behind_another_locales_delimiter_is_found():
    assert kinds("a.csv", "a,b\n1,2\n3,x;=A1\n") == {"formula"}


def test_an_archive_is_listed_with_what_is_dangerous_in_it():
    said = details("a.tar", tarred({"a.txt": b"12", "../up": b"3"}, links=[("link", "/etc")]))
    assert "3 entries of 3 bytes: a.txt, ../up, link." in said
    assert "outside the folder they unpack in: ../up." in said
    assert "links: link." in said


def test_both_names_of_a_zip_entry_are_checked():
    for legacy, name in [(b"../up", b"plain"), (b"plain", b"../up")]:
        field = struct.pack("<BL", 1, zlib.crc32(legacy)) + name
        data = zip_with_raw_name(legacy, extra=struct.pack("<HH", 0x7075, len(field)) + field)
        assert "unpack in: ../up." in details("a.zip", data)


def test_office_macros():
    assert kinds("a.xlsx", zipped({"xl/workbook.xml": b""})) == {"archive"}
    assert kinds("a.xlsx", zipped({"xl/vbaProject.bin": b""})) == {"archive", "macro"}
    assert "macro" in kinds("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + "_VBA_PROJECT".encode("utf-16le"))


def test_a_flood_of_one_kind_hides_no_other():
    found = report("a.csv", f"{TOKEN},=A1\n" * 500 + "\u202e", executable=True).findings
    assert len(found) <= MAX_FINDINGS
    assert {finding.kind for finding in found} == {"secret", "formula", "executable", "hidden_characters"}
    assert found[4].detail.endswith("There are more.")


@pytest.mark.parametrize(
    ("path", "content", "media_type"),
    [
        ("a.CSV", "a,b", "text/csv"),
        ("a.csv", image(), "image/png"),
        ("a.png", "<svg>", "image/svg+xml"),
        ("a", "words", "text/plain"),
        ("a.json", bytes(9), "application/octet-stream"),
        ("a.odt", zipped({"content.xml": "<a/>"}), "application/vnd.oasis.opendocument.text"),
        ("a.docx", image(), "image/png"),
    ],
    ids=range(7),
)
def test_content_decides_the_media_type(path, content, media_type):
    assert report(path, content).media_type == media_type
