"""A host has one cgroup version, and the other tests use it. These check the others against a folder."""

import asyncio
import os

import pytest

from runtimes.base.errors import RuntimeFailure, Unsupported
from runtimes.drivers import cgroups, systemd_scope
from runtimes.drivers.cgroup_tree import CgroupTree
from tests.cli.support import write_program

CONTROLLERS = "cpuset cpu io memory pids\n"
TOTAL_WEIGHT = min(100 * os.cpu_count(), 10_000)


def test_version_2_limits(tmp_path):
    folder = tmp_path / "parent/child"
    folder.mkdir(parents=True)
    for ancestor in (tmp_path, folder.parent):
        (ancestor / "cgroup.controllers").write_text(CONTROLLERS)
    (folder / "memory.swap.max").touch()
    (folder / "cpu.max.burst").touch()
    group = cgroups.detect(tmp_path).group("/parent/child")
    group.create(cpus=0.5, memory_bytes=1000, tasks=10)
    group.set_frozen(True)
    group.set_cpu_weight(0.25)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        "cpu.max": "50000 100000",
        "cpu.max.burst": "50000",
        "cpu.weight": "25",
        "memory.max": "1000",
        "memory.swap.max": "0",
        "pids.max": "10",
        "cgroup.freeze": "1",
    }
    assert (folder.parent / "cgroup.subtree_control").read_text() == "+cpu +memory +pids +cpuset"


def test_a_missing_controller_is_refused_with_its_name(tmp_path):
    for name in ("cpu", "cpuacct", "memory", "pids"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cgroup.procs").touch()
    with pytest.raises(Unsupported, match="controllers freezer are not available"):
        cgroups.detect(tmp_path)
    (tmp_path / "cgroup.controllers").write_text("cpu pids\n")
    with pytest.raises(Unsupported, match="controllers memory are not available"):
        cgroups.detect(tmp_path)


@pytest.fixture
def new_tree(tmp_path, monkeypatch):
    """Under a systemd that notes its arguments, and makes the scope's folder."""
    scope, trees = tmp_path / "system.slice/stockade-1.scope", []
    script = f"""echo "$@" >> {tmp_path}/calls; mkdir -p {scope}/a; touch {scope}/a/memory.swap.max
        echo {CONTROLLERS.strip()} > {scope}/cgroup.controllers; exec cat"""
    write_program(tmp_path / "bin/systemd-run", script)
    write_program(tmp_path / "bin/systemctl", f'echo "$@" >> {tmp_path}/changes; echo Refused; exit 1')
    monkeypatch.setattr(systemd_scope, "ENVIRONMENT", {"PATH": f"{tmp_path}/bin:{os.defpath}"})

    def new():
        trees.append(CgroupTree(cgroups.Hierarchy(2, tmp_path, under_systemd=True), "stockade-1"))
        return trees[-1]

    yield new
    for tree in trees:
        tree.release()


def holder_in(root):
    return int((root / "system.slice/stockade-1.scope/holder/cgroup.procs").read_text())


def test_under_systemd_nothing_above_the_scope_is_written(new_tree, tmp_path):
    asyncio.run((tree := new_tree()).hold())
    (group := tree.group("a")).create(cpus=1, memory_bytes=1000, tasks=10)
    tree.set_cpu_weight("a", 0.1)
    tree.set_cpu_weight("gone", 0.1)
    tree.remove_if_empty()
    assert {path.parent.name: path.read_text() for path in tmp_path.rglob("cpu.weight")} == {"a": "10"}
    assert (group.path, group.memory_limit()) == ("/system.slice/stockade-1.scope/a", 1000)
    assert {"--unit=stockade-1.scope", "--property=Delegate=yes", f"--property=CPUWeight={TOTAL_WEIGHT}"} < {
        *(tmp_path / "calls").read_text().split()
    }
    assert [path.parent.name for path in tmp_path.rglob("cgroup.subtree_control")] == ["stockade-1.scope"]


def test_a_scope_that_systemd_has_removed_is_not_made_by_hand(new_tree, tmp_path):
    with pytest.raises(FileNotFoundError):
        new_tree().group("a").create(cpus=1, memory_bytes=1000, tasks=10)
    assert not (tmp_path / "system.slice").exists()


def test_a_new_node_joins_the_scope_and_a_dead_holder_is_replaced(new_tree, tmp_path):
    asyncio.run((old := new_tree()).hold())
    first = holder_in(tmp_path)
    old.release()
    assert not os.path.exists(f"/proc/{first}")

    asyncio.run((new := new_tree()).hold())
    second = holder_in(tmp_path)
    asyncio.run(new.hold())
    assert holder_in(tmp_path) == second != first
    changed = (tmp_path / "changes").read_text()
    assert changed == f"set-property --runtime stockade-1.scope CPUWeight={TOTAL_WEIGHT}\n"

    os.kill(second, 9)
    os.waitid(os.P_PID, second, os.WEXITED | os.WNOWAIT)
    asyncio.run(new.hold())
    assert holder_in(tmp_path) != second
    assert len((tmp_path / "calls").read_text().splitlines()) == 1


def test_a_sandbox_at_the_top_of_the_hierarchy_is_adopted_there(new_tree, tmp_path):
    (tmp_path / "stockade-1/old").mkdir(parents=True)
    (group := (tree := new_tree()).group("old")).remove()
    tree.remove_if_empty()
    assert group.path == "/stockade-1/old"
    assert not (tmp_path / "stockade-1").exists()
    assert tree.group("old").path == "/system.slice/stockade-1.scope/old"


def test_a_sandbox_at_the_top_is_weighed_there(new_tree, tmp_path):
    (tmp_path / "stockade-1/old").mkdir(parents=True)
    new_tree().set_cpu_weight("old", 0.5)
    written = {path.parent.name: int(path.read_text()) for path in tmp_path.rglob("cpu.weight")}
    assert written == {"stockade-1": TOTAL_WEIGHT, "old": 50}


def test_a_refusal_by_systemd_is_passed_on(new_tree, tmp_path):
    write_program(tmp_path / "bin/systemd-run", "echo Failed to connect to bus >&2; exit 1")
    with pytest.raises(RuntimeFailure, match=r"stockade-1\.scope: Failed to connect to bus"):
        asyncio.run(new_tree().hold())
