"""Bad files, and a parser that a file has taken over."""

import io
import json
import random
import socket
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sessions.formats.documents import sandbox
from sessions.formats.documents.messages import Unreadable
from sessions.formats.inspection import documents
from tests.formats.documents.support import findings, line, pages, pdf, run, unzipped, word, workbook, zipped

SUMMARY = {"type": "Summary", "sections": [], "findings": [], "stopped": ""}


def claiming_a_gigabyte(data):
    at = data.rindex(b"PK\1\2") + 24
    return data[:at] + struct.pack("<I", 2**30) + data[at + 4 :]


def with_entities():
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    return word("", {"word/document.xml": f'<!DOCTYPE d [<!ENTITY e0 "lol">{entities}]><d>&e10;</d>'})


BAD_FILES = {
    "cut.xlsx": (lambda: workbook(["a"])[:-200], "damaged or cut short"),
    "cut.pdf": (lambda: b"%PDF-1.7\n1 0 obj", "damaged or cut short"),
    "bomb.docx": (lambda: claiming_a_gigabyte(word("")), "unpacks to over 512 MiB"),
    "entities.docx": (with_entities, "damaged"),
    "twice.docx": (lambda: word("", {"WORD/document.xml": "<a/>"}), "two parts with one name"),
    "other.xlsx": (lambda: word(""), "not an Excel workbook"),
    "locked.xlsx": (
        lambda: b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + "EncryptedPackage".encode("utf-16le"),
        "encrypted",
    ),
    "locked.pdf": (
        lambda: pdf(
            "", trailer=f"/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>"
        ),
        "encrypted",
    ),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_file_that_cannot_be_read_has_a_finding_with_the_cause(name):
    make, cause = BAD_FILES[name]
    assert cause in dict(findings(name, make()))["unreadable"]


@pytest.mark.parametrize("seed", range(2))
def test_a_changed_byte_gives_a_preview_or_a_reason(seed):
    chance = random.Random(seed)

    def damaged(data):
        at = chance.randrange(9, len(data))
        return data[:at] + bytes([chance.randrange(256)]) + data[at + 1 :]

    parts = unzipped(workbook(["a", 1, "=B1"]))
    parts["xl/worksheets/sheet1.xml"] = damaged(parts["xl/worksheets/sheet1.xml"])
    for name, data in {"a.xlsx": zipped(parts), "a.pdf": damaged(pdf(line("Totals")))}.items():
        try:
            outcome = pages(name, data)[0]["kind"]
        except Unreadable as error:
            outcome = str(error)
        assert outcome == "document" or "damaged" in outcome


def test_a_document_that_is_read_in_part_says_so():
    views = pages("a.docx", word(f"<w:p>{run('a' * 100_000)}</w:p><w:p>{run('b' * 3_000_000)}</w:p>"))
    assert [finding["kind"] for finding in views[0]["findings"]] == ["unscanned"]
    assert "may end before the document does" in views[0]["notes"][0]


def test_a_publication_that_has_used_its_time_leaves_the_rest_unscanned(monkeypatch):
    monkeypatch.setattr(documents, "PUBLICATION_SECONDS", 0.001)
    scanner = documents.Scanner(1)
    assert findings("a.docx", word(""), scanner) == []
    assert "took too long" in dict(findings("b.docx", word(""), scanner))["unscanned"]


@pytest.fixture
def parser_runs(monkeypatch):
    """Runs the real program, with this code in the place of its reader of Word files."""

    def replace(code, before=""):
        program = (
            "import ctypes, os, runpy, signal, socket, sys, types\n"
            "from sessions.formats.documents import messages\n"
            f"{before}\n"
            "module = sys.modules['sessions.formats.documents.parser.word'] = types.ModuleType('word')\n"
            f"module.read = module.picture = lambda data, report: exec({code!r}, globals() | locals())\n"
            "runpy.run_module('sessions.formats.documents.parser')"
        )
        monkeypatch.setattr(sandbox, "_COMMAND", [sys.executable, "-c", program])

    return replace


def read(tenant=1):
    return sandbox.read_document("word", io.BytesIO(b"file"), tenant=tenant)


def test_the_parser_reaches_no_file_socket_process_or_secret(parser_runs, tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_SECRET_KEY", "secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            "open(sys.executable, 'rb')",
            f"open('{tmp_path}/planted', 'w')",
            f"socket.socket().connect({server.getsockname()})",
            "os.fork()",
            "os.kill(parent, 0)",
            "os.execv(sys.executable, ['python', '-V'])",
            "signal.signal(signal.SIGALRM, signal.SIG_IGN)",
            "os.environ['STOCKADE_SECRET_KEY']",
            "bytearray(messages.MAX_MEMORY_BYTES)",
            "bytearray(1000)",
        ]
        parser_runs(
            f"for attempt in {attempts}:\n"
            "    try: eval(attempt)\n"
            "    except Exception as error: report.stopped += type(error).__name__ + ' '\n"
            "    else: report.stopped += 'done '",
            before="parent = os.getppid()",
        )
        assert read().summary.stopped.split() == [
            *["PermissionError"] * 7,
            *("KeyError", "MemoryError", "done"),
        ]


def test_nothing_is_parsed_where_the_filter_is_refused(parser_runs):
    refuse = "from runtimes.terminal import confinement; confinement._FILTER_MODE = 99"
    parser_runs("os._exit(7)", before=refuse)
    with pytest.raises(Unreadable, match="This host cannot confine the parser"):
        read()


def answers(*lines):
    text = "".join(f"{json.dumps(each)}\n" for each in lines)
    return f"os.write(1, {text.encode()!r}); os._exit(0)"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("ctypes.string_at(0)", "crashed"),
        ("os._exit(0)", "not valid"),
        ("while True: os.write(1, bytes(65536))", "not valid"),
        (answers(SUMMARY | {"findings": [["approved", "Yes."]]}), "not valid"),
        (
            answers(SUMMARY, [{"type": "paragraph", "text": [{"text": "a", "mark": '"><script>'}]}]),
            "not valid",
        ),
        (answers(SUMMARY, [{"type": "picture", "number": "../download"}]), "not valid"),
    ],
)
def test_a_bad_answer_is_refused(parser_runs, code, reason):
    parser_runs(code)
    with pytest.raises(Unreadable, match=reason):
        read().blocks(1)


def test_a_picture_must_have_the_pixels_that_it_announces(parser_runs):
    parser_runs(answers({"type": "Pixels", "width": 2000, "height": 2000}))
    with pytest.raises(Unreadable, match="not valid"):
        sandbox.render_picture("word", io.BytesIO(b"file"), 1, tenant=1)


def test_a_parser_that_hangs_is_killed(parser_runs):
    parser_runs("while True: pass", before="messages.MAX_SECONDS = 1")
    with pytest.raises(Unreadable, match="too long"):
        read()


def test_one_tenant_cannot_take_every_parser(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_WAIT_SECONDS", 0)
    started, finish = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def read(self, size):
            started.set()
            finish.wait()
            return super().read(size)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(sandbox.read_document, "word", Slow(word("")), tenant=1)
        try:
            started.wait()
            with pytest.raises(Unreadable, match="Too many other documents"):
                read(tenant=1)
            assert sandbox.read_document("word", io.BytesIO(word("")), tenant=2).pages == []
        finally:
            finish.set()
        assert first.result().pages == []
