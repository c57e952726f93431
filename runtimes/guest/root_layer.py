"""The session's own layer of the root filesystem, on its volume.

Whoever has the volume mounted runs this before a sandbox starts: the host for gVisor, and the first process
of a microVM. It never walks or follows what the session wrote.
"""

import os
import stat

# Without redirect_dir, renaming a folder of the image fails. The rest keep the layer whole by itself,
# and free of any tie to the image's inodes, which a restored backup changes.
OPTIONS = "redirect_dir=on,index=off,metacopy=off"
# Where a session finds what it wrote over an image that has since been replaced.
PREVIOUS = "previous-root"
# In the home folder, with an image's digest: a layer that was copied out of a snapshot.
RESCUED = ".stockade-root-"
# At the top of such a layer: the paths of the image that the session had removed, each ending in a NUL.
REMOVED = ".stockade-removed"


def prepare(volume: str, image_digest: str) -> tuple[str, str]:
    """Return overlayfs's upper and work folders for this image."""
    layers, name = f"{volume}/root", image_digest.removeprefix("sha256:")
    upper, work = f"{layers}/{name}", f"{volume}/work"
    for folder in (layers, work):
        os.makedirs(folder, exist_ok=True)
    if not os.listdir(layers):
        _take_rescued(f"{volume}/home", layers)
    os.makedirs(upper, exist_ok=True)
    # Over another image, its package database and libraries would be those of the one that was revoked.
    for other in set(os.listdir(layers)) - {name}:
        _set_aside(f"{layers}/{other}", upper)
    return upper, work


def _take_rescued(home: str, layers: str) -> None:
    for name in os.listdir(home):
        digest = name.removeprefix(RESCUED)
        if name.startswith(RESCUED) and len(digest) == 64:
            status = os.lstat(f"{home}/{name}")
            # The user could otherwise make one, and so write anywhere in a class that has no root.
            if stat.S_ISDIR(status.st_mode) and status.st_uid == 0:
                os.rename(f"{home}/{name}", f"{layers}/{digest}")
                return


def _set_aside(layer: str, upper: str) -> None:
    # overlayfs hides the marks of removed files only in folders that it has merged.
    for entry in os.scandir(layer):
        if stat.S_ISCHR(entry.stat(follow_symlinks=False).st_mode):
            os.unlink(entry.path)
    os.rename(layer, f"{upper}/{PREVIOUS}")


def clear_mount_points(root: str) -> None:
    """A session that left a file or a link in the place of /home could never start again."""
    for path in (f"{root}/home", f"{root}/home/user"):
        if os.path.islink(path) or (os.path.lexists(path) and not os.path.isdir(path)):
            os.rename(path, f"{path}.{os.urandom(4).hex()}")
