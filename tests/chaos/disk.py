"""A small filesystem for an installation's data, which a test can fill, or cut the power to."""

import fcntl
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.client import eventually

_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, 2


def lose_unflushed_writes(mount_point):
    """From now on nothing reaches the disk, not even the journal."""
    assert os.path.ismount(mount_point)
    folder = os.open(mount_point, os.O_RDONLY)
    try:
        fcntl.ioctl(folder, _SHUT_DOWN, struct.pack("I", _WITHOUT_FLUSHING))
    finally:
        os.close(folder)


def _take_all(file):
    while free := shutil.disk_usage(file.name).free:
        try:
            os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, free)
        except OSError:
            return


class Disk:
    def __init__(self, size_mb):
        self._folder = Path(tempfile.mkdtemp(prefix="stockade-disk-", dir="/var/tmp"))
        self._image, self.path = self._folder / "disk.ext4", self._folder / "disk"
        self._size_mb = size_mb

    def __enter__(self):
        self.path.mkdir()
        subprocess.run(
            ["mkfs.ext4", "-q", "-m0", self._image, f"{self._size_mb}M"], check=True, capture_output=True
        )
        self.mount()
        return self

    def __exit__(self, *_):
        self.unmount()
        shutil.rmtree(self._folder)

    def mount(self):
        subprocess.run(["mount", "-o", "loop,noinit_itable", self._image, self.path], check=True)

    def mounts_within(self):
        points = (line.split()[1] for line in Path("/proc/mounts").read_text().splitlines())
        return [point for point in points if point.startswith(f"{self.path}/")][::-1]

    def unmount(self):
        for point in (*self.mounts_within(), self.path):
            eventually(
                lambda point=point: not subprocess.run(["umount", point], capture_output=True).returncode
            )

    @contextmanager
    def full(self):
        with tempfile.TemporaryFile(dir=self.path) as file:
            _take_all(file)
            yield

    @contextmanager
    def kept_full(self):
        """As by a program that goes on trying, and takes whatever is freed."""
        done, full = threading.Event(), threading.Event()

        def refill(file):
            while not done.wait(0.02):
                _take_all(file)
                full.set()

        with tempfile.TemporaryFile(dir=self.path) as file:
            (filler := threading.Thread(target=refill, args=[file])).start()
            try:
                assert full.wait(30)
                yield
            finally:
                done.set()
                filler.join()
