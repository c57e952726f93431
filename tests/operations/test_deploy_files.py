import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.stack import ROOT

DEPLOY = ROOT / "deploy"


def test_djangos_deployment_checks_pass_with_the_example_environment(tmp_path):
    example = dict(re.findall(r"^(STOCKADE_\w+)=(.*)$", (DEPLOY / "stockade.env").read_text(), re.MULTILINE))
    env = (
        os.environ | example | {"STOCKADE_DATA": str(tmp_path), "DJANGO_SETTINGS_MODULE": "console.settings"}
    )
    command = [sys.executable, "manage.py", "check", "--deploy", "--fail-level", "WARNING"]
    checked = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")
    assert "no issues (3 silenced)" in checked.stdout


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="This host has no systemd")
def test_systemd_accepts_the_units(tmp_path):
    for unit in DEPLOY.glob("*.service"):
        text = unit.read_text().replace("/opt/stockade/.venv/bin/stockade", sys.executable)
        (tmp_path / unit.name).write_text(text)
    units = sorted(tmp_path.iterdir())
    verified = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (len(units), verified.returncode) == (4, 0), verified.stderr
    # It only warns of a misspelt setting.
    assert "stockade" not in verified.stderr


def test_restarting_the_nodes_unit_does_not_stop_the_drains():
    node, drain = ((DEPLOY / f"stockade-{name}.service").read_text() for name in ("node", "drain"))
    assert "drain" not in node
    assert not re.search(r"^(Requires|Requisite|BindsTo|PartOf)=", drain, re.MULTILINE)
    assert re.search(r"^After=.*stockade-node.service", drain, re.MULTILINE)
    timeout, allowed = re.search(r"drain --timeout (\d+)\nTimeoutStopSec=(\d+)", drain).groups()
    assert int(timeout) < int(allowed)
