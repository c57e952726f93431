import os
import subprocess
import sys

import pytest

from tests.stack import ROOT


@pytest.fixture
def settings_of_harness(owner):
    """All that a harness is told. With E2B_DOMAIN set, the SDK has no address of E2B's to fall back to."""
    return {
        "STOCKADE_URL": owner.url,
        "STOCKADE_TOKEN": owner.token,
        "E2B_API_URL": owner.url,
        "E2B_SANDBOX_URL": owner.url,
        "E2B_API_KEY": owner.token.replace("stk_", "e2b_"),
        "E2B_DOMAIN": "e2b.invalid",
    }


@pytest.fixture
def sdk(settings_of_harness, monkeypatch):
    """Points the clients in this process at the installation."""
    for name, value in settings_of_harness.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def environment(settings_of_harness, tmp_path):
    """For a program of its own, with this checkout's `stockade` as a command."""
    (command := tmp_path / "bin/stockade").parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec {sys.executable} -m console.cli "$@"\n')
    command.chmod(0o755)
    path = os.pathsep.join([str(command.parent), os.path.dirname(sys.executable), os.environ["PATH"]])
    return settings_of_harness | {
        "PATH": path,
        "PYTHONPATH": str(ROOT),
        "HOME": str(tmp_path),
        "LANG": "C.UTF-8",
    }


@pytest.fixture
def shell(environment, tmp_path):
    (folder := tmp_path / "here").mkdir()

    def run(script, code=0, **variables):
        done = subprocess.run(
            ["bash", "-ec", script],
            env=environment | variables,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    run.folder = folder
    return run
