"""The comparison of two volumes, against what the kernel shows through real mounts."""

import asyncio
import os
import random
import shutil
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote_to_bytes

import pytest

from runtimes.base.errors import RuntimeFailure
from runtimes.drivers.microvm.disks import VOLUME_FEATURES
from runtimes.guest import root_layer
from runtimes.protocol.comparisons import MAX_CHANGES
from runtimes.storage import comparison
from runtimes.storage.comparison import Side
from runtimes.storage.merged_tree import Tree

NAMES = [b"a", b"b", b"c", b"\xff\n", b"long" * 40]


class Volume:
    """Mounted as a sandbox sees it, at `root`. A copy has its latest changes only in its journal."""

    def __init__(self, folder, stack, features=""):
        self.file, self.image, self.root = folder / "volume.ext4", folder / "image", folder / "root"
        self._mounted, self._stack = folder / "mounted", stack
        for path in ("workspace", "etc/a/b", "usr/a", "usr/b/c"):
            (self.image / path).mkdir(parents=True)
        for path in ("etc/b", "etc/a/a", "etc/a/b/c", "usr/a/a", "usr/b/c/a"):
            (self.image / path).write_text(path)
        (self.image / "usr/c").symlink_to("/etc")
        options = ["-O", features] if features else []
        subprocess.run(["mkfs.ext4", "-q", "-b4096", "-I256", *options, self.file, "64M"], check=True)
        self._mount(self._mounted, "-o", "loop,noatime", self.file)
        for name in ("workspace", "home"):
            (self._mounted / name).mkdir()
        upper, work = root_layer.prepare(str(self._mounted), "sha256:0")
        layers = f"lowerdir={self.image},upperdir={upper},workdir={work},{root_layer.OPTIONS}"
        self._mount(self.root, "-t", "overlay", "-o", layers, "overlay")
        self._mount(self.root / "workspace", "--bind", self._mounted / "workspace")

    def _mount(self, target, *arguments):
        target.mkdir(exist_ok=True)
        subprocess.run(["mount", *arguments, target], check=True)
        self._stack.callback(subprocess.run, ["umount", "--lazy", target], check=True)

    def copy(self):
        subprocess.run(["sync", "-f", self._mounted], check=True)
        copy = self.file.with_name(os.urandom(4).hex())
        subprocess.run(["cp", "--sparse=always", self.file, copy], check=True)
        opened = self._stack.enter_context(open(copy, "rb"))  # noqa: SIM115
        copy.unlink()
        return Side(opened, self.image)

    def files(self):
        found, root = {}, bytes(self.root)
        for folder, folders, files in os.walk(root):
            for path in (os.path.join(folder, name) for name in folders + files):
                status = os.lstat(path)
                read = {
                    stat.S_IFREG: lambda path: Path(os.fsdecode(path)).read_bytes(),
                    stat.S_IFLNK: os.readlink,
                }
                content = read.get(stat.S_IFMT(status.st_mode), lambda _: None)(path)
                found[path.removeprefix(root)] = (status.st_mode, status.st_uid, content)
        return found


@pytest.fixture
def volume(request, tmp_path):
    with ExitStack() as stack:
        yield Volume(tmp_path, stack, getattr(request, "param", ""))


def compared(then, now, **options):
    trees = (Tree(side.volume.fileno(), bytes(side.image)) for side in (then, now))
    return comparison.compare_trees(*trees, **options)


def change_something(volume, chance):
    files = volume.files()
    folders = [path for path, (mode, *_) in files.items() if stat.S_ISDIR(mode)]
    root, name = bytes(volume.root), chance.choice(sorted(files))
    old, new = root + name, root + chance.choice(sorted(folders)) + b"/" + chance.choice(NAMES)
    mode, _, content = files[name]
    action = chance.choice(
        ["write", "write", "mkdir", "link", "remove", "rename", "rename", "edit", "edit", "own"]
    )
    if name == b"/workspace" or os.path.lexists(new):
        return
    if action == "write":
        with open(new, "wb") as file:
            file.seek(chance.choice([0, 0, 2**20 - 5]))
            file.write(chance.randbytes(chance.choice([0, 10, 9000])))
    elif action == "mkdir":
        os.mkdir(new)
    elif action == "link":
        os.symlink(chance.choice([b"/etc", b"../" * 30]), new)
    elif action == "remove":
        (shutil.rmtree if stat.S_ISDIR(mode) else os.unlink)(old)
        if chance.random() < 0.5:
            os.mkdir(old)
    elif action == "rename":
        if not new.startswith(old + b"/") and (b"/workspace/" in old) == (b"/workspace/" in new):
            os.rename(old, new)
    elif action == "own":
        os.lchown(old, chance.choice([0, 70_000]), -1)
    elif stat.S_ISREG(mode) and content:
        before = os.stat(old)
        with open(old, "r+b") as file:
            file.seek(len(content) - 1)
            file.write(chance.choice([content[-1:], b"!"]))
        os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("volume", ["", VOLUME_FEATURES], indirect=True, ids=["gvisor", "microvm"])
def test_it_finds_what_a_walk_of_the_mounted_files_finds(volume):
    chance, kinds = random.Random(17), set()
    then, old = volume.copy(), volume.files()
    for _ in range(12):
        for _ in range(20):
            change_something(volume, chance)
        now, new = volume.copy(), volume.files()
        expected = {
            path: "added" if path not in old else "removed" if path not in new else "changed"
            for path in old | new
            if old.get(path) != new.get(path)
        }
        found = compared(then, now)
        assert {unquote_to_bytes(each.encoded_path): each.change for each in found.items} == expected
        assert found.cut is None
        kinds |= set(expected.values())
        then, old = now, new
    assert kinds == {"added", "changed", "removed"}


def test_a_folder_of_the_image_is_followed_through_renames(volume):
    root, then = volume.root, volume.copy()
    (root / "usr/b").rename(root / "usr/beside")
    (root / "etc/a").rename(root / ("far" * 60))
    moved = volume.copy()
    (root / "usr/beside").rename(root / ("near" * 60))
    (root / ("near" * 60)).rename(root / "usr/b")
    (root / ("far" * 60)).rename(root / "etc/a")
    added = [each.path for each in compared(then, moved).items if each.change == "added" and each.size]
    assert added == [f"/{'far' * 60}/a", f"/{'far' * 60}/b/c", "/usr/beside/c/a"]
    assert compared(then, volume.copy()).items == []


def test_it_says_when_the_list_may_not_be_all(volume):
    workspace = volume.root / "workspace"
    (edited := workspace / "src/deep/down/main.py").parent.mkdir(parents=True)
    edited.write_text("old")
    then = volume.copy()
    edited.write_text("new")
    (workspace / "modules").mkdir()
    for number in range(MAX_CHANGES - 2):
        (workspace / f"modules/{number}").touch()
    exact = compared(then, volume.copy())
    assert (len(exact.items), exact.cut) == (MAX_CHANGES, None)

    (workspace / "modules/one more").touch()
    over = compared(then, volume.copy())
    assert (len(over.items), over.cut) == (MAX_CHANGES, "too_many")
    assert over.items[-1].path == "/workspace/src/deep/down/main.py"
    assert compared(then, then, seconds=0).cut == "too_slow"

    shutil.rmtree(workspace / "modules")
    subprocess.run(["mkdir", "-p", "/".join(["x" * 200] * 25)], cwd=workspace, check=True)
    deep = compared(then, volume.copy())
    assert (len(deep.items), deep.cut) == (21, "too_deep")


def test_a_damaged_volume_gives_a_clear_error(volume):
    then = volume.copy()
    (volume.root / "workspace/innocent").touch()
    now = volume.copy()
    assert [each.path for each in asyncio.run(comparison.compare(then, now)).items] == ["/workspace/innocent"]
    Path(f"/proc/self/fd/{now.volume.fileno()}").write_bytes(
        now.volume.read().replace(b"innocent", b"../../..")
    )
    with pytest.raises(
        RuntimeFailure, match=r"^A volume cannot be read: a folder has a name that cannot exist"
    ):
        asyncio.run(comparison.compare(then, now))
