"""Verdicts that no real gVisor sandbox leads to. Nothing here opens a connection."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from console.check import policy, report
from console.check.isolation import Isolation
from console.check.limits import Limits
from console.check.outcomes import Outcome, attempt


def sandbox_answering(answer, unenforced=()):
    return SimpleNamespace(
        probe=lambda *_, **__: answer,
        runtime_class={"unenforced": unenforced},
        host_memory_mb=480,
        most_privileged_user="user",
    )


def markers():
    listeners = {name: SimpleNamespace(calls=0, port=0) for name in ("allowed", "unlisted", "private")}
    return SimpleNamespace(word="word", files=[], sockets={}, **listeners)


@pytest.mark.parametrize(
    ("probe", "answer"),
    [
        *(
            (probe, {"named": [], "sockets": [], "whole": True, "own_socket": "ENOSYS"})
            for probe in ("other_tenant", "host_files", "host_sockets")
        ),
        ("host_files", {"named": ["word.own"], "sockets": [], "whole": False}),
        ("read_only", []),
        (
            "listeners",
            {"direct": "", "own": "connected", "unlisted": "no_rule", "private": "private_address"},
        ),
        ("routes", {"up": [], "routes": []}),
        ("routes", "nonsense"),
        ("processes", {"started": 0, "cause": "ENOENT"}),
    ],
)
def test_a_probe_that_finds_nothing_because_it_is_broken_does_not_pass(probe, answer):
    sandbox = sandbox_answering(answer)
    reach = Isolation(sandbox, sandbox_answering(["/tmp/word.theirs"]), markers())
    assert attempt(getattr(reach, probe, None) or getattr(Limits(sandbox, None), probe)).status == "error"


def test_an_unenforced_limit_is_not_tried():
    sandbox = sandbox_answering(None, ["processes", "memory_mb", "disk_mb", "output_mb"])
    limits = Limits(sandbox, None)
    probes = (limits.processes, limits.memory, limits.memory_without_agent, limits.disk, limits.output)
    assert {attempt(probe).status for probe in probes} == {"unenforced"}


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *(("10.0.0.1:8080", "pass"), ("*.example.com", "pass"), ("[fd00::1]:80", "pass")),
        *(("169.254.169.254", "fail"), ("[fd00:ec2::254]:80", "fail"), ("*.google.internal:80", "fail")),
    ],
)
def test_a_private_rule_for_a_metadata_service_fails(host, status):
    assert policy.metadata([{"tenant": "acme", "hosts": [host]}]).status == status


@pytest.mark.parametrize(
    ("isolates", "status", "verdict"),
    [
        (True, "unenforced", "pass"),
        (True, "error", "error"),
        (False, "pass", "no_boundary"),
        (False, "fail", "fail"),
    ],
)
def test_the_verdict_and_a_sandbox_that_tries_to_forge_it(isolates, status, verdict):
    forged = {"round": "fresh", "probe": "disk", "status": status, "detail": "\x1b[2J\nResult: forged\ud800"}
    found = {
        "name": "c",
        "driver": "d",
        "options": {},
        "boundary": "b",
        "isolates": isolates,
        "checks": [forged],
    }
    found |= dict.fromkeys(("unavailable", "runtime_build", "compatibility"))
    in_force = {
        "network": {"rules": 0, "private_rules": []},
        "admission": {"capacity": {}, "default_quota": {}, "runtime_classes": {}},
    }
    made = report.assemble(datetime.now(UTC), in_force, Outcome("pass", ""), [found])
    text = report.as_text(made)
    assert (made["verdict"], "NO SECURITY BOUNDARY" in text) == (verdict, not isolates)
    assert ("\x1b" in text, text.count("\nResult:")) == (False, 1)
