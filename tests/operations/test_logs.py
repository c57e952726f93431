import json
import logging

import pytest

from console.common import logs
from runtimes.base.tools import SetupError

AWKWARD = 'a\nb\r\x1b[2J\x85\u2028\udc80 "é" \\ \nstk_hush /login/link/hush?next=/invitations/hush'


def line_of(formatter):
    error = ValueError(AWKWARD)
    record = logging.LogRecord(
        "sessions", logging.ERROR, "", 0, "Saw %s", (AWKWARD,), (ValueError, error, None)
    )
    record.fields = {"actor": AWKWARD, "status": 200}
    return formatter().format(record)


@pytest.mark.parametrize("name", logs.FORMATTERS)
def test_any_text_stays_on_one_line_and_loses_its_secrets(name):
    line = line_of(logs.FORMATTERS[name])
    assert line.isprintable()
    assert "hush" not in line
    assert line.count("[hidden]") == 9


def test_json_keeps_the_rest_of_the_text():
    line, expected = json.loads(line_of(logs.JsonFormatter)), AWKWARD.replace("hush", "[hidden]")
    assert (line["message"], line["actor"], line["status"]) == (f"Saw {expected}", expected, 200)


@pytest.mark.parametrize("name", ["STOCKADE_LOG_FORMAT", "STOCKADE_LOG_LEVEL"])
def test_a_wrong_setting_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "loud")
    with pytest.raises(SetupError, match=f"{name} must be one of"):
        logs.configuration()


def test_by_default_a_request_leaves_no_line(client, db, caplog):
    assert client.get("/api/v1/me").headers["X-Request-ID"]
    assert not caplog.records
