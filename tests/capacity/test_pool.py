"""The pool of volumes, on a small disk of its own."""

import os
import subprocess
from pathlib import Path

import pytest

from runtimes.base.sizes import MIB
from runtimes.storage import loop
from runtimes.storage.pool import FILE, Pool
from tests.chaos.disk import Disk
from tests.client import eventually
from tests.stack import Stack


def taken_mb(node):
    return (node / FILE).stat().st_blocks * 512 // MIB


def test_all_its_free_space_can_be_written_on_a_full_host():
    with Disk(2048) as disk:
        pool = Pool(disk.path)
        pool.attach(600 * MIB)
        # Smaller and larger again, so that the space has been in the balloon. Then as a timer would.
        for headroom in (64 * MIB, 200 * MIB):
            pool.balance(headroom)
        subprocess.run(["fstrim", pool.mount_point], check=True)
        # fstrim returns before XFS has finished.
        requests = Path("/sys/block", loop.device_name(pool.mount_point), "inflight")
        eventually(lambda: taken_mb(disk.path) < 100 and requests.read_text().split() == ["0", "0"])
        pool.reallocate()
        assert 200 <= taken_mb(disk.path) < 320
        with disk.full(), open(pool.volumes / "file", "wb", buffering=0) as file:
            with pytest.raises(OSError, match="No space left"):  # noqa: PT012
                while True:
                    file.write(b"x" * MIB)
            os.fsync(file.fileno())
        pool.detach()
        pool.attach(0)
        content = (pool.volumes / "file").read_bytes()
        assert len(content) == content.count(b"x") > 160 * MIB


def test_it_grows_ahead_of_a_session_and_gives_the_space_back():
    with Disk(1536) as disk, Stack(data=disk.path / "data", MIN_FREE_DISK_MB=64) as stack:
        node, session = stack.layout.node, stack.operator.session(limits={"memory_mb": 128, "disk_mb": 2048})
        at_first, room_mb = taken_mb(node), int(session.sh("df -m --output=avail . | tail -1"))
        session.sh(f"dd if=/dev/zero of=f bs=1M count={room_mb + 100} conv=fsync 2>&1")
        assert taken_mb(node) > at_first
        session.ok("DELETE")
        eventually(lambda: taken_mb(node) <= at_first + 64)
        stack.stop()
        assert (taken_mb(node) < 160, disk.mounts_within()) == (True, [])
