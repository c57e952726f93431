"""Usage over time: on real sandboxes, and with a clock that the test moves."""

import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from runtimes.protocol.records import Meter
from sessions.capacity import metering, usage_history
from sessions.core.actors import SYSTEM
from sessions.lifecycle.transitions import move
from sessions.models import Session, UsageSample
from tests.client import eventually
from tests.people.conftest import Cast

NOON = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0) - timedelta(days=10)
BURN = "python3 -c 'import time\nwhile time.process_time() < 0.5: pass'"


def test_short_runs_count_once_across_a_suspension_a_node_restart_and_a_crash(stack, owner):
    def total(name):
        return sum(row[name] for row in stack.operator.ok("GET", f"/tenants/{owner.tenant}/usage")["items"])

    def is_added_up():
        with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database:
            return not database.execute("SELECT 1 FROM sandboxes_usageinterval").fetchall()

    began = time.monotonic()
    session = owner.session(limits={"cpus": 2})
    session.sh(BURN)
    first = stack.cpu_seconds(session.id)
    session.suspend()
    most_seconds = time.monotonic() - began
    eventually(is_added_up)
    assert total("used_cpu_seconds") >= first
    assert 0.5 < total("running_seconds") < most_seconds

    before, began = total("used_cpu_seconds"), time.monotonic()
    session.sh(BURN)
    stack.kill("node")
    session.sh(BURN)
    second = stack.cpu_seconds(session.id)
    stack.kill_sandbox(session.id)
    session.until(state="suspended", reason="crashed")
    most_seconds += time.monotonic() - began
    eventually(is_added_up)
    # Whatever was counted twice would hold at least one of the loops.
    assert second - 1e-3 < total("used_cpu_seconds") - before < second + 0.5
    assert 1.5 < total("running_seconds") < most_seconds
    assert total("allocated_cpu_seconds") == pytest.approx(2 * total("running_seconds"), abs=0.05)


class History:
    """Times are in seconds after NOON."""

    def __init__(self, monkeypatch):
        self.cast, self.now = Cast(), NOON
        monkeypatch.setattr(timezone, "now", lambda: self.now)

    def at(self, seconds):
        self.now = NOON + timedelta(seconds=seconds)
        return self.now

    def start(self, seconds, state="running"):
        session = self.cast.session("member", state=state)
        vars(session).update(charged=state == "running", cpus=2, memory_mb=100, metered_at=self.at(seconds))
        session.save()
        return session

    def change(self, session, seconds, to, **changes):
        self.at(seconds)
        assert move(session, to, "session_changed", actor=SYSTEM, **changes)

    def stop(self, session, seconds, cpu=0):
        self.change(
            session, seconds, "suspended", charged=False, meter=Meter(cpu, self.at(seconds).timestamp())
        )

    def update(self, seconds, session=None, cpu=0, alive=None, generation=1):
        meter = Meter(cpu, self.at(seconds if alive is None else alive).timestamp())
        status = SimpleNamespace(generation=generation, outcome=SimpleNamespace(meter=meter))
        metering.update(self.at(seconds), {session.pk: status} if session else {})

    def column(self, name):
        return [round(each, 3) for each in UsageSample.objects.order_by("at").values_list(name, flat=True)]


@pytest.fixture
def history(db, monkeypatch):
    monkeypatch.setattr(metering, "CUT_AT_ONCE", 1)
    return History(monkeypatch)


def test_a_run_is_shared_between_the_periods_that_it_crosses(history):
    session = history.start(240)
    history.update(270, session, cpu=3)
    assert history.column("running_seconds") == [30]
    history.stop(session, 630, cpu=39)
    history.update(700)
    history.update(1000)
    assert history.column("running_seconds") == [60, 300, 30]
    assert history.column("allocated_cpu_seconds") == [120, 600, 60]
    assert history.column("used_cpu_seconds") == [6, 30, 3]
    assert (history.column("running"), history.column("peak_running")) == ([0, 1, 1], [1, 1, 1])


def test_a_peak_counts_those_that_ran_at_the_same_moment(history):
    for began, ended in (10, 20), (20, 30), (310, 330), (320, 340):
        history.stop(history.start(began), ended)
    history.change(history.start(350, "queued"), 355, "suspended")
    history.update(400)
    assert (history.column("peak_cpus"), history.column("peak_queued")) == ([2, 4], [0, 1])
    assert history.column("running_seconds") == [20, 40]


def test_one_that_has_yielded_and_is_frozen_counts_only_its_memory(history):
    session = history.start(0)
    read_before_the_freeze = Session.objects.get()
    history.change(session, 10, "running", frozen_mb=50)
    history.change(session, 30, "running", frozen_mb=None)
    history.change(session, 35, "running", frozen_mb=50)
    history.stop(read_before_the_freeze, 100)
    history.update(200)
    assert (history.column("allocated_cpu_seconds"), history.column("memory_mb_seconds")) == ([30], [10_000])


def test_the_time_that_a_host_was_off_is_not_counted(history):
    session = history.start(0)
    history.update(60, session, cpu=5)
    history.update(86_400)
    history.update(86_410, session, cpu=0, alive=0)
    history.change(session, 86_411, "suspended", charged=False, meter=Meter())
    history.update(86_420)
    assert (history.column("running_seconds"), history.column("used_cpu_seconds")) == ([60], [5])


def test_the_time_that_only_the_node_was_away_is_counted_later(history):
    session = history.start(0)
    history.update(100)
    history.update(400, session, cpu=4)
    assert (history.column("running_seconds"), history.column("used_cpu_seconds")) == ([300, 100], [3, 1])


def test_cpu_is_counted_afresh_for_each_sandbox(history):
    session = history.start(0)
    history.stop(session, 10, cpu=7)
    history.change(session, 20, "resuming", charged=True, generation=2)
    history.update(21, session, cpu=7, generation=1)
    history.update(30, session, cpu=2, generation=2)
    assert (history.column("running_seconds"), history.column("used_cpu_seconds")) == ([20], [9])


def test_cpu_from_before_the_upgrade_is_not_put_into_the_first_period(history):
    session = history.start(0)
    Session.objects.update(metered_cpu_seconds=None)
    history.update(10, session, cpu=90_000)
    history.update(20, session, cpu=90_001)
    assert history.column("used_cpu_seconds") == [1]


def test_a_sample_keeps_what_was_counted_before_it_and_charts_read_no_session(history):
    history.stop(history.start(10), 130, cpu=36)
    history.update(140)
    usage_history.take_sample()
    with CaptureQueriesContext(connection) as queries:
        shown = history.cast.browser("operator").get("/admin/usage?days=90").text
    assert "<td>0.07</td><td>0.01</td>" in shown
    assert not [query for query in queries if 'FROM "sandboxes_session"' in query["sql"]]
