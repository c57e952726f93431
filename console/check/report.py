"""The report, as JSON and as text. docs/check.md describes format 1."""

import os
import textwrap
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from itertools import groupby

from console.check.api import Json
from console.check.outcomes import Outcome
from runtimes.terminal.safe_text import safe_text

FORMAT = 1
# The worst is first.
VERDICTS = {
    "fail": "FAILED",
    "no_boundary": "NO SECURITY BOUNDARY, whatever the probes found",
    "error": "INCONCLUSIVE",
    "pass": "passed",
}


def assemble(started_at: datetime, policy: Json, on_metadata: Outcome, classes: list[Json]) -> Json:
    host, checks = os.uname(), [{"round": "policy", "probe": "metadata", **asdict(on_metadata)}]
    for each in classes:
        weak = [] if each["isolates"] or each["unavailable"] else ["no_boundary"]
        each["verdict"] = _worst([check["status"] for check in each["checks"]] + weak)
    return {
        "format": FORMAT,
        "verdict": _worst([on_metadata.status, *(each["verdict"] for each in classes)]),
        "started_at": started_at.isoformat(timespec="seconds"),
        "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "stockade": metadata.version("stockade"),
        "host": {"kernel": f"{host.sysname} {host.release}", "machine": host.machine},
        "policy": policy,
        "checks": checks,
        "classes": classes,
    }


def _worst(statuses: list[str]) -> str:
    return next((verdict for verdict in VERDICTS if verdict in statuses), "pass")


def as_text(report: Json) -> str:
    network, admission = report["policy"]["network"], report["policy"]["admission"]
    private = [f"{rule['tenant']} to {', '.join(rule['hosts'])}" for rule in network["private_rules"]]
    lines = [
        f"Stockade {report['stockade']}, checked at {report['started_at']}",
        _field("Host kernel", f"{report['host']['kernel']} on {report['host']['machine']}"),
        _field("Network", f"only through the gateway, which denies by default; {network['rules']} rules"),
        _field("Private rules", "; ".join(private) or "none"),
        _field("Capacity", _pairs(admission["capacity"])),
        _field("Default quota", _pairs(admission["default_quota"])),
        *_checks(report["checks"]),
    ]
    for each in report["classes"]:
        lines += ["", *_class(each, admission["runtime_classes"])]
    lines += ["", *(f"{each['name']}: {_summary(each)}" for each in report["classes"])]
    lines.append(f"Result: {VERDICTS[report['verdict']]}")
    # Much of it was chosen by a sandbox.
    return safe_text("\n".join(lines).encode(errors="backslashreplace")) + "\n"


def _summary(found: Json) -> str:
    notes = [VERDICTS[found["verdict"]]]
    for status, title in (("fail", "failed"), ("unenforced", "unenforced"), ("skipped", "left out")):
        if probes := dict.fromkeys(each["probe"] for each in found["checks"] if each["status"] == status):
            notes.append(f"{title}: {', '.join(probes)}")
    return "; ".join(notes)


def _class(found: Json, allowed: Json) -> list[str]:
    name, build = found["name"], found["runtime_build"]
    tenants = [
        slug for slug, names in allowed.items() if (found["default"] if names is None else name in names)
    ]
    warning = "" if found["isolates"] or found["unavailable"] else "NO SECURITY BOUNDARY: "
    lines = [
        f"Runtime class {name}",
        _field("Driver", f"{found['driver']} {_pairs(found['options'])}"),
        _field("Boundary", warning + found["boundary"]),
        _field("Open to", ", ".join(tenants) or "no tenant"),
    ]
    if build:
        mounts = (f"{each['path']}({each['type']},{each['access']})" for each in found["mounts"])
        lines += [
            _field("Root", "allowed" if found["allows_root"] else "not allowed"),
            _field("Suspends to", found["keeps"]),
            _field("Unenforced", ", ".join(found["unenforced"]) or "nothing"),
            _field("Runtime build", f"{build['version']} {build['digest']}"),
            _field("Image", f"{found['image']['name']} {found['image']['digest']}"),
            _field("Guest kernel", found["guest_kernel"]),
            _field("Mounts", " ".join(mounts)),
        ]
    lines += _checks(found["checks"])
    if not (tried := found["compatibility"]):
        return [*lines, "", "  Compatibility was not tried."]
    lines += ["", f"  Compatibility of the image {tried['image']['name']} {tried['image']['digest']}"]
    for status in ("works", "missing", "unsupported"):
        lines += [
            _row(status, each["name"], each["detail"]) for each in tried["trials"] if each["status"] == status
        ]
    return lines


def _checks(checks: list[Json]) -> list[str]:
    """Probes that passed in an earlier round share one line."""
    lines, passed = [], set()
    for name, group in groupby(checks, lambda check: check["round"]):
        lines += ["", f"  Round: {name}"]
        again = []
        for check in group:
            if check["status"] == "pass" and check["probe"] in passed:
                again.append(check["probe"])
                continue
            lines.append(_row(check["status"], check["probe"], check["detail"]))
            if check["status"] == "pass":
                passed.add(check["probe"])
        if again:
            lines.append(_row("pass", "again", ", ".join(again)))
    return lines


def _pairs(values: Json) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def _field(title: str, text: str) -> str:
    return _wrapped(f"  {title:14} ", text)


def _row(status: str, name: str, detail: str) -> str:
    return _wrapped(f"    {status.upper() if status in ('fail', 'error') else status:11} {name:20} ", detail)


def _wrapped(start: str, text: str) -> str:
    """It also removes newlines, with which a sandbox could forge a row."""
    indents = {"initial_indent": start, "subsequent_indent": " " * len(start)}
    return textwrap.fill(text, 120, **indents, break_on_hyphens=False) or start.rstrip()  # type: ignore[arg-type]
