"""The plain copy that Docker and Kubernetes make, as root and as the files' unprivileged owner."""

import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from runtimes.base.tree_copy import copy_tree

USER = 4321
AWKWARD = """
printf start > sparse; truncate -s 1T sparse; echo end >> sparse
mkdir -m 2750 closed; echo in > closed/file; ln closed/file same; ln -s /etc/passwd link; mkfifo -m 640 pipe
echo run > $'\\xff\\n'; chmod 4711 $'\\xff\\n'; touch -d 2001-02-03 closed/file closed; chmod 0 closed/file closed
(for _ in {1..25}; do mkdir $(printf %0200d 0); cd $(printf %0200d 0); done; echo deep > file)
"""


def listing(folder):
    fields = "%P %y %m %U:%G %n %T@ %l"
    found = subprocess.check_output(
        ["find", folder, "-printf", f"{fields}\\0", "-type", "f", "-printf", "%s\\0"]
    )
    return sorted(found.split(b"\0"))


@pytest.mark.parametrize("copier", [0, USER])
def test_a_copy_keeps_owners_modes_times_links_and_holes_and_leaves_its_source_as_it_was(copier):
    with tempfile.TemporaryDirectory() as top:
        source, target = Path(top, "source"), Path(top, "target")
        for folder in (top, source, target):
            os.makedirs(folder, exist_ok=True)
            os.chown(folder, USER, 0)
        subprocess.run(["bash", "-ec", AWKWARD], cwd=source, user=USER, check=True)
        os.setxattr(source / "same", "user.note", b"kept")
        before = listing(source)
        with ProcessPoolExecutor(1, get_context("fork"), os.setuid, (copier,)) as child:
            assert 0 < child.submit(copy_tree, str(source), str(target)).result() < 2**20
        assert listing(target) == listing(source) == before
        assert (target / "same").samefile(target / "closed/file")
        assert not (target / "same").samefile(source / "same")
        assert ((target / "same").read_text(), os.getxattr(target / "same", "user.note")) == ("in\n", b"kept")
        with open(target / "sparse", "rb") as file:
            assert (file.read(6), os.pread(file.fileno(), 9, 2**40 - 1)) == (b"start\0", b"\0end\n")
        assert (target / "sparse").stat().st_blocks < 1000
