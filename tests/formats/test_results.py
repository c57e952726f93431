"""What a sandbox may write in place of an execution's records."""

import base64
import json
import random
from itertools import pairwise

from runtimes.channel.flow import ERRORS
from runtimes.node.output import OutputLog
from runtimes.node.results import RECORDS, Splitter
from sessions.formats import results
from sessions.formats.results import Renderer


def record(kind, **fields):
    return b"\x1e" + json.dumps({"type": kind, **fields}).encode() + b"\n"


def result(**fields):
    return record("result", **{"main": False, "text": "a", "html": "", "image": ""} | fields)


def rendered(data, *room):
    renderer = Renderer(*room)
    renderer.feed(data)
    return renderer.finish()


def pieces(data, chance):
    cuts = sorted({0, len(data), *(chance.randrange(len(data)) for _ in range(8))})
    return [data[start:end] for start, end in pairwise(cuts)]


def test_a_record_that_is_wrong_is_left_out_and_the_rest_is_kept():
    for wrong in (
        result(text=1),
        result(text="\ud800"),
        result(svg="<svg>"),
        record("ended", count=2**70),
        record("other"),
        b'\x1e{"a":' + b"[" * 100_000 + b"\n",
        b"\xff\n",
    ):
        found = rendered(wrong + result())
        assert (found.incomplete, [each.text for each in found.results]) == (True, ["a"]), wrong[:50]
    assert not rendered(result()).incomplete


def test_counts_and_sizes_are_bounded():
    assert len(rendered(result() * 5000).results) == results.MAX_RESULTS
    assert len(rendered(result(text="x" * 1000) * 10, 2500).results) == 2
    assert len(rendered(result(text="x" * 10**6)).results[0].text) < results.MAX_TEXT_BYTES + 100
    error = rendered(record("error", name="n" * 10**5, value="v" * 10**6, traceback="")).error
    assert len(error.name + error.value) < results.MAX_TRACEBACK_BYTES + 500


def test_what_is_no_image_is_not_passed_on():
    for image in ("not base64", "é", base64.b64encode(b"<svg onload='go()'/>").decode()):
        (found,) = rendered(result(image=image)).results
        assert (found.png, found.text) == (None, f"a\n{results.UNREADABLE}")


def test_markup_cannot_hold_controls_or_fill_memory():
    bomb = "<div>" + "".join(f"<b id={number}>" for number in range(10_000)) + "</div>" + "<p>x</p>" * 10_000
    plain, large = rendered(result(html="<p title=x>&#x202e;a") + result(html=bomb)).results
    assert (plain.html, large.html, large.text) == ("<p>\\u202ea</p>", None, "a")


def test_records_and_stderr_come_apart_however_the_lane_is_cut(tmp_path):
    chance = random.Random(18)
    for trial in range(40):
        parts = [chance.choice([b"warning\n", b"50%\r", result(text=str(number))]) for number in range(12)]
        logs = {lane: OutputLog(tmp_path / f"{trial}.{lane}", 2**20) for lane in (ERRORS, RECORDS)}
        renderer = Renderer()
        for piece in pieces(b"".join(parts), chance):
            # A new one each time, as after a restart of the node.
            for log, run in Splitter(logs).split(piece):
                log.append(log.total, run)
                if log is logs[RECORDS]:
                    renderer.feed(run)
        assert logs[ERRORS].read(0, 2**20) == b"".join(part for part in parts if part[0] != 0x1E)
        numbers = [str(number) for number, part in enumerate(parts) if part[0] == 0x1E]
        assert [each.text for each in renderer.finish().results] == numbers


def test_a_lane_that_keeps_switching_costs_few_writes(tmp_path):
    logs = {lane: OutputLog(tmp_path / str(lane), 2**20) for lane in (ERRORS, RECORDS)}
    runs = [run for _, run in Splitter(logs).split(b"a\x1e\n" * 10_000)]
    assert (len(runs) < 1100, b"".join(runs)) == (True, b"a\x1e\n" * 10_000)
