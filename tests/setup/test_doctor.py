import os
import platform

import pytest

from console.cli.main import main
from runtimes.contract import Unsupported
from runtimes.host import SetupError, checks, prepare
from runtimes.layout import Layout


@pytest.fixture(autouse=True)
def empty_installation(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("STOCKADE_IMAGES", str(tmp_path / "store"))


def no_cgroups():
    raise Unsupported("The memory controller is off. Turn it on.")


GAPS = {
    "Linux virtual machine": (platform, "system", lambda: "Darwin"),
    "Use x86-64 or ARM64": (platform, "machine", lambda: "riscv64"),
    "Boot Linux 4.15": (platform, "release", lambda: "4.9.0-19-amd64"),
    "modprobe loop": (checks, "LOOP_CONTROL", checks.LOOP_CONTROL / "absent"),
    "Turn it on": (checks.cgroups, "detect", no_cgroups),
}


def test_a_fit_host_passes_and_nothing_is_changed(tmp_path, capsys):
    assert main(["doctor"]) == 0
    assert "The first start builds it" in capsys.readouterr().out
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("fix", GAPS)
def test_doctor_and_the_node_give_the_same_fix(fix, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(*GAPS[fix])
    assert main(["doctor"]) == 1
    assert fix in capsys.readouterr().out
    with pytest.raises(SetupError, match=fix):
        prepare(Layout.from_environment(), print)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("has_sudo", "status"), [(True, 0), (False, 1)])
def test_an_ordinary_user_needs_sudo(monkeypatch, has_sudo, status):
    find_tool = checks.find_tool
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(checks, "find_tool", lambda name: has_sudo if name == "sudo" else find_tool(name))
    assert main(["doctor"]) == status
    with pytest.raises(SetupError, match="needs root"):
        prepare(Layout.from_environment(), print)


def test_a_data_folder_that_is_a_file_fails(tmp_path, capsys):
    (tmp_path / "data").touch()
    assert main(["doctor"]) == 1
    assert "Set STOCKADE_DATA" in capsys.readouterr().out
