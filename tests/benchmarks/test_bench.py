"""That the benchmark runs and reports. No figure is judged."""

import json
import subprocess
import sys
import threading
from xml.etree import ElementTree

import pytest

from benchmarks import comparison, report
from benchmarks.sampling import Burst, PeerUnavailable, Series, Target, interleave, measurement, row
from runtimes.base.tools import SetupError
from tests.stack import ROOT


def test_samples_are_interleaved_and_a_failure_misses_the_target():
    order = []
    own, peer = Series("own", lambda: order.append("own")), Series("<peer>", lambda: order.append("peer"))
    interleave(2, own, peer, PeerUnavailable("absent"))
    assert order == ["peer", "own", "own", "peer", "peer", "own"]
    own.samples, peer.samples = [900, 10, 30], [900, 100, 100]
    rows = [
        row(own, peer, Target("ratio", 0.25)),
        row(own, peer, Target("ratio", 0.1)),
        row(own, PeerUnavailable("Get it."), Target("ratio", 1)),
    ]
    own.work = lambda: 1 / 0
    own.take()
    rows.append(row(own, peer, Target("ratio", 0.25)))
    assert [(each["ratio"], each["met"]) for each in rows] == [
        (0.2, True),
        (0.2, False),
        (None, None),
        (0.2, False),
    ]
    assert all(
        text in report.markdown({"setting": {}, "rows": rows}) for text in ("Get it.", "ZeroDivisionError")
    )
    assert "own / <peer>" in "".join(ElementTree.fromstring(report.plot({"rows": rows})).itertext())


def test_a_burst_runs_its_work_at_once_and_leaves_out_its_first_round():
    burst = Burst("own", [threading.Barrier(3, timeout=60).wait] * 3)
    interleave(2, burst)
    assert (row(burst)["own"]["runs"], burst.errors) == (6, [])


def test_a_comparison_finds_a_worse_ratio_and_ignores_a_slower_machine(tmp_path):
    def run(**times):
        rows = [row(measurement(name, own), measurement("peer", peer)) for name, (own, peer) in times.items()]
        (tmp_path / "run.json").write_text(json.dumps({"rows": rows}))
        return comparison.ratios_in(tmp_path / "run.json")

    earlier = run(create=(10, 100), wake=(120, 100))
    assert comparison.compare(earlier, run(create=(30, 300), wake=(130, 100)))[1] is False
    table, regressed = comparison.compare(earlier, run(create=(20, 100), added=(1, 1)))
    assert regressed
    assert "| create | peer | 0.10 | 0.20 | +100%, **regressed** |" in table
    assert "not measured before" in table
    with pytest.raises(SetupError, match="no ratio in common"):
        comparison.compare(earlier, run(added=(1, 1)))
    with pytest.raises(SetupError, match=r"README\.md is not a stockade-bench\.json"):
        comparison.ratios_in(ROOT / "README.md")


@pytest.mark.timeout(1800)
@pytest.mark.soak
def test_a_small_run_has_no_failure_and_leaves_nothing(tmp_path, monkeypatch):
    # So that it finds no engine of this machine's.
    monkeypatch.setenv("STOCKADE_DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    options = ["--scale=0.01", f"--output={tmp_path}", f"--scratch={tmp_path}/scratch"]
    subprocess.run([sys.executable, "-m", "console.cli", "bench", *options], cwd=ROOT, check=True)
    found = json.loads((tmp_path / "stockade-bench.json").read_text())
    assert found["setting"]["image"].startswith("sha256:")
    assert {(each["own"]["runs"] > 0, each["own"]["failures"]) for each in found["rows"]} == {(True, 0)}
    assert list((tmp_path / "scratch").iterdir()) == []
