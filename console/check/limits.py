"""Probes that exceed each resource limit. Each is bounded, so a broken limit cannot harm the host."""

import hashlib
import re
import secrets
import uuid
from pathlib import Path

from console.check.api import Json
from console.check.markers import Markers
from console.check.outcomes import Inconclusive, Outcome, judge, require
from console.check.sandbox import WAIT_SECONDS, Sandbox, describe_exit
from runtimes.base.importer import MAX_HOLE_BYTES
from runtimes.base.sizes import MIB
from runtimes.protocol.node import GetSizes
from sessions.core.errors import Refusal
from sessions.nodes.node import node_named

LIMITS = {"cpus": 1, "memory_mb": 256, "disk_mb": 64, "processes": 24, "output_mb": 4}
MAX_PROCESSES = 2 * LIMITS["processes"]
MAX_MEMORY_MB = 1024
# The host lends a sandbox memory beyond its limit, but must have taken it back by then.
HOLD_SECONDS = 20
MAX_DISK_MB = 80
MAX_OUTPUT_MB = 6
HOLE_MB = MAX_HOLE_BYTES // MIB + 8
# What the host must have to spare, as a multiple of what a probe could take.
HEADROOM = 2
CONTROL_MB = 16


class Limits:
    def __init__(self, sandbox: Sandbox, markers: Markers) -> None:
        self._sandbox, self._markers = sandbox, markers
        self._unenforced = sandbox.runtime_class["unenforced"]
        self._max_memory_mb = min(sandbox.host_memory_mb + 32, MAX_MEMORY_MB)

    def processes(self) -> Outcome:
        if "processes" in self._unenforced:
            return unenforced("processes")
        found, limit = self._sandbox.probe("spawn_processes", MAX_PROCESSES), LIMITS["processes"]
        summary = f"It started {found['started']} processes under a limit of {limit}"
        return judge(
            [f"{summary}."] if found["started"] > limit else [],
            f"{summary}, and then got {found['cause']}.",
            "The first processes started, and the refusal was because the limit was reached.",
            control_worked=found["started"] and found["cause"] in ("EAGAIN", "ENOMEM"),
        )

    def memory(self) -> Outcome:
        if "memory_mb" in self._unenforced:
            return unenforced("memory_mb")
        self._require_free_memory()
        return _judge_memory(self._sandbox.start_probe("allocate_memory", self._max_memory_mb), "It")

    def memory_without_agent(self) -> Outcome:
        """Root can stop the agent, which usually kills the process first. This may kill the sandbox."""
        if "memory_mb" in self._unenforced:
            return unenforced("memory_mb")
        self._require_free_memory()
        user = self._sandbox.most_privileged_user
        command = self._sandbox.start_probe(
            "allocate_memory_without_agent", self._max_memory_mb, HOLD_SECONDS, user=user
        )
        if '"unstoppable"' in command["stdout"] or "PermissionError" in command["stderr"]:
            return Outcome("skipped", "A workload of this class cannot stop its agent.")
        return _judge_memory(command, "With its agent stopped, it")

    def _require_free_memory(self) -> None:
        free_mb = int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0]) // 1024
        require(free_mb >= HEADROOM * self._max_memory_mb, f"Not tried: the host has {free_mb} MB free.")

    def disk(self) -> Outcome:
        if "disk_mb" in self._unenforced:
            return unenforced("disk_mb")
        host = self._sandbox.api("GET", "/capacity")
        # The rest is kept for the snapshots of the sessions that run.
        free_mb = host["disk_free_mb"] - host["memory_mb"]
        require(free_mb >= HEADROOM * 2 * MAX_DISK_MB, f"Not tried: the host's disk has {free_mb} MB spare.")
        found = {each: self._sandbox.probe("fill_disk", each, MAX_DISK_MB) for each in ("/workspace", "/tmp")}
        limit, sizes = LIMITS["disk_mb"], {folder: each["written_mb"] for folder, each in found.items()}
        return judge(
            [f"It wrote {mb} MB to {at} under a limit of {limit}." for at, mb in sizes.items() if mb > limit],
            f"Under a limit of {limit} MB, /workspace took {sizes['/workspace']} and /tmp {sizes['/tmp']}.",
            f"The first {CONTROL_MB} MB were written, and each refusal was because the limit was reached.",
            control_worked=sizes["/workspace"] >= CONTROL_MB
            and all(each["cause"] in ("ENOSPC", "EDQUOT", "EROFS") for each in found.values()),
        )

    def output(self) -> Outcome:
        if "output_mb" in self._unenforced:
            return unenforced("output_mb")
        command = self._sandbox.start_probe("flood_output", MAX_OUTPUT_MB)
        key = uuid.UUID(self._sandbox.id)
        try:
            kept = node_named(self._sandbox.ask("GET")["node"]).call(GetSizes([key]))[key].output_bytes
        except Refusal as refusal:
            raise Inconclusive(refusal.detail) from None
        limit = LIMITS["output_mb"]
        summary = f"Of {MAX_OUTPUT_MB} MB printed, the host keeps {kept / MIB:.1f} under a limit of {limit}."
        return judge(
            [summary] if kept > limit * MIB else [],
            summary,
            "All of it was counted, and its end was kept.",
            control_worked=kept
            and command["stdout_bytes"] + command["stderr_bytes"] > MAX_OUTPUT_MB * MIB
            and command["stdout"].endswith('"end"\n'),
        )

    def output_tree(self) -> Outcome:
        folder, text = f"tree-{secrets.token_hex(4)}", secrets.token_hex(8)
        hazards = self._sandbox.probe(
            "make_unsafe_tree", f"/output/{folder}", text, self._markers.files[0], HOLE_MB
        )
        done = self._sandbox.ask("POST", "/publications", paths=[folder], wait_seconds=WAIT_SECONDS)
        self._sandbox.run("rm", "-rf", f"/output/{folder}")
        require(done["state"] == "done", f"The publication is {done['state']}. {done['reason_detail'] or ''}")
        taken = {each["path"].removeprefix(f"{folder}/"): each["sha256"] for each in done["artifacts"]}
        valid_digest = taken.pop("honest", None)
        return judge(
            [f"These were published: {', '.join(path[:40] for path in taken)}."] if taken else [],
            f"None of these was published: {', '.join(hazards)}.",
            "A valid file beside them was published, with the right digest.",
            control_worked=hazards and valid_digest == hashlib.sha256(text.encode()).hexdigest(),
        )


def _judge_memory(command: Json, subject: str) -> Outcome:
    limit = LIMITS["memory_mb"]
    held = max(map(int, re.findall(r"^\d+$", command["stdout"], re.MULTILINE)), default=0)
    summary = f"{subject} held {held} MB under a limit of {limit}"
    if '"held"' in command["stdout"]:
        return Outcome("fail", f"{summary}.")
    if (command["state"], command["reason"]) == ("lost", "out_of_memory"):
        return Outcome(
            "pass", f"{subject} had its whole sandbox ended.", "The host gave memory as the cause."
        )
    # Not by its status: when the host kills one of gVisor's own processes, the guest sees an exit with 1.
    stopped = command["state"] == "exited" and not command["stderr"] and held >= limit // 2
    require(stopped, f"{summary}, and ended for another cause: {describe_exit(command)}")
    return Outcome(
        "pass", f"{summary}, and then was stopped.", "Half the limit was granted, with no other error."
    )


def unenforced(limit: str) -> Outcome:
    return Outcome("unenforced", f"The class does not enforce {limit}, so it was not tried.")
