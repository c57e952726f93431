import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty

import pytest
from kombu import Connection

from console.worker.broker import WAKE_UP, Transport
from tests.cli.support import ROOT, eventually


@pytest.fixture
def open_queue(tmp_path):
    options = {"data_folder_in": str(tmp_path), "data_folder_out": str(tmp_path)}
    return lambda: Connection(transport=Transport, transport_options=options).SimpleQueue("work", no_ack=True)


def test_beat_runs_the_reconciler_in_one_process_that_stops_on_sigterm(tmp_path):
    environment = os.environ | {"STOCKADE_DATA": str(tmp_path), "DJANGO_SETTINGS_MODULE": "console.settings"}
    worker = subprocess.Popen([sys.executable, "-m", "tests.worker.sample_worker"], cwd=ROOT, env=environment)
    try:
        eventually(lambda: (tmp_path / "ticks").exists() and len((tmp_path / "ticks").read_text()) >= 2)
        assert subprocess.run(["pgrep", "--parent", str(worker.pid)]).returncode == 1
    finally:
        worker.terminate()
        assert worker.wait() == 0
    assert not list(ROOT.glob("celerybeat*"))


def test_a_damaged_message_is_dropped(open_queue, tmp_path):
    (tmp_path / "0_0_damaged.work.msg").write_text('{"bo')
    queue = open_queue()
    queue.put("whole")
    assert queue.get_nowait().payload == "whole"
    assert os.listdir(tmp_path) == []


def test_a_reader_never_sees_half_a_message(open_queue, tmp_path):
    writer, reader, received = open_queue(), open_queue(), []
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [writer.put([number, "x" * 100_000]) for number in range(200)])
        while not writing.done() or os.listdir(tmp_path):
            with suppress(Empty):
                received.append(reader.get_nowait().payload[0])
    assert sorted(received) == list(range(200))


def test_a_message_wakes_a_reader_that_is_waiting(open_queue, tmp_path):
    writer, reader = open_queue(), open_queue()
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(reader.get, timeout=30)
        eventually((tmp_path / WAKE_UP).exists)
        writer.put("news")
        assert reading.result().payload == "news"


def test_expired_messages_do_not_pile_up_while_nobody_reads(open_queue, tmp_path):
    queue = open_queue()
    queue.put("lasting")
    for _ in range(5):
        queue.put("passing", expiration=0.001)
        time.sleep(0.002)
    assert len(os.listdir(tmp_path)) == 2
    assert queue.get_nowait().payload == "lasting"
