"""cgroup v2, against a folder. tests/cluster/test_chart.py runs a node in a real container."""

import math

import pytest

from runtimes.base.errors import Unsupported
from runtimes.drivers import cgroups, container
from runtimes.drivers.cgroup_tree import CgroupTree


def test_sandboxes_go_under_the_containers_cgroup_and_nothing_above_it_is_written(tmp_path, monkeypatch):
    (own := tmp_path / "pods/own").joinpath("stockade-1/a").mkdir(parents=True)
    files = {
        "cgroup.type": "domain",
        "cgroup.procs": "7\n",
        "cpu.max": "max 100000\n",
        "memory.max": "4096\n",
    }
    files |= dict.fromkeys(("cgroup.controllers", "stockade-1/cgroup.controllers"), "cpu memory pids\n")
    for name, text in (files | {"stockade-1/a/memory.swap.max": ""}).items():
        (own / name).write_text(text)
    hierarchy = cgroups.Hierarchy(2, tmp_path)
    with pytest.raises(Unsupported, match="not in a container"):
        container.take_cgroup(hierarchy, "0::/\n")

    monkeypatch.setenv(container.CGROUP_VARIABLE, path := container.take_cgroup(hierarchy, "0::/pods/own\n"))
    (group := CgroupTree(hierarchy, "stockade-1").group("a")).create(cpus=1.5, memory_bytes=1000, tasks=10)
    assert (own / "node/cgroup.procs").read_text() == "7"
    assert (group.path, group.limits()) == ("/pods/own/stockade-1/a", (1.5, 1000))
    assert hierarchy.group(path).limits() == (math.inf, 4096)
    assert {each.parent for each in tmp_path.rglob("cgroup.subtree_control")} == {own, own / "stockade-1"}
