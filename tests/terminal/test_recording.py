import errno
import json
import resource
from contextlib import closing, contextmanager
from itertools import count

import pytest

from runtimes.terminal.recording import MAX_CHUNK_BYTES, read_recording
from runtimes.terminal.segments import UnreadableTerminal
from tests.terminal.support import CAPTURES, BlockingTerminal, cut, filtered


def parse(chunks):
    header, *events = map(json.loads, b"".join(chunks).splitlines())
    assert header["version"] == 2
    times = [event[0] for event in events]
    assert times == sorted(times)
    return header, events


def play(oracle, chunks):
    header, events = parse(chunks)
    steps = [data.encode() if code == "o" else list(map(int, data.split("x"))) for _, code, data in events]
    return oracle.play(*steps, size=(header["width"], header["height"]))


def state(terminal):
    return terminal.cols, terminal.rows, terminal.raw_offset, terminal.screen(), terminal.repaint()


def reopened_state(folder):
    with closing(BlockingTerminal.open(folder)) as terminal:
        return state(terminal)


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def write_lines(terminal, numbers):
    for number in numbers:
        terminal.feed(b"\x1b[3%dmline %d %s\r\n" % (number % 8, number, b"." * 40))


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_recording_holds_the_filtered_output_and_the_resizes(new_terminal, tmp_path):
    terminal = new_terminal(folder=tmp_path)
    for chunk in (b"\xe6\x97", b"\xa5\x1b]52;c;SECRET", b"\x07!"):
        terminal.feed(chunk)
    terminal.resize(100, 30)
    header, events = parse(read_recording(tmp_path))
    assert (header["width"], header["height"]) == (80, 24)
    assert [event[1:] for event in events[1:]] == [["o", "日"], ["o", "!"], ["r", "100x30"]]
    assert b"SECRET" not in stored(tmp_path)


def test_a_long_recording_comes_whole_in_bounded_chunks(new_terminal, tmp_path):
    terminal, chunk = new_terminal(folder=tmp_path), "é\r\n" * 16_000
    for _ in range(40):
        terminal.feed(chunk.encode())
    chunks = list(read_recording(tmp_path))
    assert len(list(tmp_path.iterdir())) > 1
    assert max(map(len, chunks)) <= MAX_CHUNK_BYTES
    assert [event[2] for event in parse(chunks)[1][1:]] == [chunk] * 40


def test_past_its_limit_a_recording_drops_its_oldest_part(new_terminal, oracle, tmp_path):
    terminal = new_terminal(folder=tmp_path, limit=50_000)
    terminal.feed(b"$ shell\x1b[?1049h\x1b[Hheading\x1b[2;24r\x1b[2Hfirst words\r\n")
    for start in range(0, 3000, 100):
        write_lines(terminal, range(start, start + 100))
        assert len(stored(tmp_path)) <= 50_000
    assert b"first words" not in stored(tmp_path)
    assert play(oracle, read_recording(tmp_path)) == oracle.play(terminal.repaint())
    terminal.feed(b"\x1b[?1049l")
    assert play(oracle, read_recording(tmp_path))["lines"][0] == "$ shell"


def test_a_recording_can_be_read_while_it_is_trimmed(new_terminal, tmp_path):
    terminal = new_terminal(folder=tmp_path, limit=2_000_000)
    blocks = (b"block %d\r\n" % number * 4000 for number in count())
    for _ in range(50):
        terminal.feed(next(blocks))
    chunks = []
    for chunk in read_recording(tmp_path):
        chunks.append(chunk)
        for _ in range(10):
            terminal.feed(next(blocks))
    repaints = [data for _, _, data in parse(chunks)[1] if data.startswith("\x1bc")]
    assert len(repaints) > 1


@pytest.mark.parametrize("name", CAPTURES)
def test_a_terminal_reopened_at_any_moment_carries_on_as_if_it_had_not_been(new_terminal, tmp_path, name):
    steady, folder = new_terminal(), tmp_path / "reopened"
    folder.mkdir()
    (folder / "record.json").write_text("{}")
    new_terminal(folder=folder, limit=16_000).close()
    for chunk in cut(CAPTURES[name], seed=1, pieces=40):
        with closing(BlockingTerminal.open(folder)) as reopened:
            assert reopened.feed(chunk).output.replace(b"\a", b"") == steady.feed(chunk).output.replace(
                b"\a", b""
            )
            assert state(reopened) == state(steady)
    assert (folder / "record.json").read_text() == "{}"


def test_a_string_stays_swallowed_across_a_restart(new_terminal, tmp_path):
    new_terminal(folder=tmp_path).feed(b"a\x1b]52;c;")
    with closing(BlockingTerminal.open(tmp_path)) as terminal:
        assert terminal.feed(b"11;?\x07b").output == b"b"


def test_a_write_torn_at_any_byte_loses_only_itself(new_terminal, oracle, tmp_path):
    terminal = new_terminal(folder=tmp_path)
    terminal.feed(b"\x1b[?2004h\x1b[32mkept")
    terminal.resize(40, 10)
    before = state(terminal)
    (path,) = tmp_path.iterdir()
    whole_bytes = path.stat().st_size
    terminal.feed(b" torn")
    data = path.read_bytes()
    assert reopened_state(tmp_path) == state(terminal)
    for length in range(whole_bytes, len(data)):
        for padding in (b"", bytes(64)):
            for other in tmp_path.iterdir():
                other.unlink()
            path.write_bytes(data[:length] + padding)
            assert reopened_state(tmp_path) == before
    with closing(BlockingTerminal.open(tmp_path)) as reopened:
        reopened.feed(b" again")
    assert reopened_state(tmp_path) == state(reopened)
    assert play(oracle, read_recording(tmp_path))["lines"][0] == "kept again"


def test_a_torn_checkpoint_falls_back_to_the_segment_before(new_terminal, tmp_path):
    terminal = new_terminal(folder=tmp_path, limit=20_000)
    while len(list(tmp_path.iterdir())) < 2:
        write_lines(terminal, [1])
    newest = max(tmp_path.iterdir())
    newest.write_bytes(newest.read_bytes()[:-1])
    assert reopened_state(tmp_path) == state(terminal)


def test_a_format_from_a_later_version_is_refused(new_terminal, tmp_path):
    new_terminal(folder=tmp_path).close()
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b"terminal 1\n", b"terminal 2\n"))
    with pytest.raises(UnreadableTerminal):
        BlockingTerminal.open(tmp_path)
    with pytest.raises(UnreadableTerminal):
        list(read_recording(tmp_path))


def test_a_failing_disk_does_not_stop_the_screen(new_terminal, oracle, tmp_path, caplog):
    terminal = new_terminal(folder=tmp_path)
    with files_limited_to(len(stored(tmp_path)) + 10):
        for chunk in cut(CAPTURES["vim"][:9000], seed=2):
            terminal.feed(chunk)
        terminal.sync()
    assert f"Errno {errno.EFBIG}" in caplog.text
    assert terminal.screen().lines == oracle.play(filtered(CAPTURES["vim"][:9000]))["lines"]
    terminal.sync()
    assert reopened_state(tmp_path) == state(terminal)
    assert play(oracle, read_recording(tmp_path)) == oracle.play(terminal.repaint())
