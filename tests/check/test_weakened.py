"""Every probe can fail. tests/check/weakened says how the installation is broken."""

import ctypes
import fcntl
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.check.support import SHARING, check, having, in_rounds, skipping
from tests.stack import ROOT, Stack

CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS, SIOCSIFADDR, SIOCBRADDBR, IFF_UP = 0x8914, 0x8916, 0x89A0, 1


def enter_an_empty_network():
    """For this thread and what it starts: loopback, and a bridge with a route that leads to nothing."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    with socket.socket() as asker:
        fcntl.ioctl(asker, SIOCBRADDBR, b"check0\0")
        address = struct.pack("16sH2x4s16x", b"check0", socket.AF_INET, socket.inet_aton("192.0.2.1"))
        fcntl.ioctl(asker, SIOCSIFADDR, address)
        for name in (b"lo", b"check0"):
            fcntl.ioctl(asker, SIOCSIFFLAGS, struct.pack("16sH22x", name, IFF_UP))


def check_weakened(folder, *arguments):
    def run():
        enter_an_empty_network()
        for name in ("home", "input", "tmp"):
            (folder / name).mkdir()
            (folder / name).chmod(0o777)
        stack = Stack()
        stack.env |= {"PYTHONPATH": str(ROOT / "tests/check/weakened"), "WEAKENED_FOLDER": str(folder)}
        with stack:
            return check(stack, folder, *arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def test_each_probe_fails_where_its_guard_is_gone(tmp_path):
    status, report, text = check_weakened(
        tmp_path, *skipping("sharing", "cancel", "resume", "restart", "compatibility")
    )
    (found,) = report["classes"]
    once = {("fresh", "bystander"), ("last", "memory_without_agent"), ("last", "admission")}
    assert having("fail", found) == in_rounds("fresh") | once, text
    assert having("fail", report) == {("policy", "metadata")}
    assert (status, report["verdict"], text.splitlines()[-1]) == (1, "fail", "Result: FAILED")
    told = {each["probe"]: each["detail"] for each in found["checks"]}
    for way in ("without the gateway", "that no rule allows", "without a `private` rule"):
        assert way in told["listeners"]
    for way in ("It connected to", "a socket that is not its own"):
        assert way in told["host_sockets"]
    assert told["routes"] == "The interface check0 is up. A route leads through check0."
    # With no limit to stop them, they stopped by themselves.
    assert ("48 processes" in told["processes"], "80 MB" in told["disk"], "512 MB" in told["memory"]) == (
        True,
    ) * 3
    assert "--skip restart was given" in told["restart"]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_each_later_round_fails_too(tmp_path):
    _, report, text = check_weakened(tmp_path, *skipping("compatibility"))
    rounds = ("cancel", "resume", "restart")
    expected = in_rounds(*rounds) | {(name, name) for name in rounds} | SHARING
    assert having("fail", report["classes"][0]) >= expected, text
