"""What the Kubernetes driver concludes from what it is told. tests/cluster has the real thing."""

import json
import random
from contextlib import suppress

import pytest

from runtimes.base.errors import Unsupported
from runtimes.base.importer import Budget
from runtimes.base.tools import SetupError
from runtimes.drivers.kubernetes import files, preflight, statuses
from runtimes.drivers.kubernetes.settings import Settings

GIVEN_UP = [{"type": "DisruptionTarget", "reason": "DeletionByPodGC"}]
DENY_ALL = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
CONTROL = {"podSelector": {"matchLabels": {"stockade/role": "control"}}, "egress": [{}]}


def pod(phase, *states, machine="m", deleted=True, conditions=()):
    containers = [{"name": "c", "state": {state: {}}} for state in states]
    return {
        "metadata": {"deletionTimestamp": "now"} if deleted else {},
        "spec": {"nodeName": machine},
        "status": {"phase": phase, "containerStatuses": containers, "conditions": conditions},
    }


@pytest.mark.parametrize(
    ("found", "gone"),
    [
        (pod("Failed", "terminated", "terminated"), True),
        (pod("Failed", deleted=False), True),
        (pod("Pending", machine=""), True),
        (pod("Failed", "terminated", conditions=GIVEN_UP), True),
        (pod("Pending", machine="", deleted=False), False),
        (pod("Pending", "waiting"), False),
        (pod("Running", "terminated", "running"), False),
        (pod("Failed", "running", "running", conditions=GIVEN_UP), False),
        (pod("Failed", "terminated", "waiting", conditions=GIVEN_UP), False),
        (pod("Failed", conditions=GIVEN_UP), False),
    ],
)
def test_a_pod_is_gone_only_on_its_kubelets_word(found, gone):
    assert statuses.is_gone(found) == gone


def policies(*specs):
    return [{"metadata": {"name": f"p{number}"}, "spec": spec} for number, spec in enumerate(specs)]


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ([CONTROL], "no deny-all"),
        ([DENY_ALL | {"policyTypes": ["Ingress"]}], "no deny-all"),
        ([DENY_ALL | {"podSelector": {"matchLabels": {"app": "other"}}}], "no deny-all"),
        ([DENY_ALL, {"podSelector": {}, "ingress": [{}]}], "NetworkPolicy p1"),
        (
            [DENY_ALL, CONTROL | {"podSelector": {"matchLabels": {"stockade/role": "sandbox"}}}],
            "NetworkPolicy p1",
        ),
    ],
)
def test_policies_must_deny_all_and_open_nothing(specs, cause):
    preflight.require_deny_all(policies(DENY_ALL, CONTROL))
    with pytest.raises(Unsupported, match=cause):
        preflight.require_deny_all(policies(*specs))


def test_a_readers_list_is_taken_only_if_it_is_safe_and_matches_its_bytes(tmp_path):
    chance, taken = random.Random(9), 0
    paths = ["a", "b/c", "d", "e", "../x", "/etc/passwd", "a//b", "", "n\0", "x" * 2000]
    for _ in range(3000):
        entries = [
            {"path": chance.choice(paths), "size": chance.choice([0, 5, 10, -5]), "executable": False}
            for _ in range(chance.randrange(5))
        ]
        with suppress(ValueError):
            files.write_list(
                tmp_path, entries, {"skipped": [], "skipped_count": 0}, 10, Budget(files=2, bytes=10)
            )
            listed = list(map(json.loads, (tmp_path / "files.jsonl").read_text().splitlines()))
            names, sizes = [each["path"] for each in listed], [each["size"] for each in listed]
            assert (sum(sizes), min(sizes) >= 0, len(set(names)) == len(names) <= 2) == (10, True, True)
            assert set(names) <= set(paths[:4])
            taken += 1
    assert taken > 10


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CANARY", ""),
        ("CANARY", "127.0.0.1"),
        ("CANARY", "0.0.0.0:7444"),
        ("CANARY", "node.example.com"),
        ("REPOSITORY", "sandboxes"),
        ("REPOSITORY", "registry.example.com/sandboxes:latest"),
        ("NAMESPACE", "../secrets"),
        ("RUNTIME_CLASS", "gVisor"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv("STOCKADE_KUBERNETES_CANARY", "2001:db8::1")
    monkeypatch.setenv("STOCKADE_KUBERNETES_REPOSITORY", "registry.example.com:5000/team/sandboxes")
    assert Settings.from_environment().canary == ("2001:db8::1", 7444)
    monkeypatch.setenv(f"STOCKADE_KUBERNETES_{name}", value)
    with pytest.raises(SetupError, match=f"STOCKADE_KUBERNETES_{name}"):
        Settings.from_environment()
