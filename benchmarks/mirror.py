"""Fills the current folder with what `real_work` reads. It runs in a sandbox, with only Python's library."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

PYTHON_PACKAGES = ("django~=5.2.0", "pytest~=8.4.0", "requests~=2.32.0")
VITE = "8.3.4"
FILES_PER_FOLDER, FILES_PER_TEST_FILE, TESTS_PER_FILE = 20, 100, 20


def run(*argv: str, cwd: str = ".") -> None:
    subprocess.run(argv, cwd=cwd, check=True)


def write(path: str, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def source_tree(files: int) -> None:
    seeded = random.Random(1)
    for number in range(files):
        folder, module = f"part{number // FILES_PER_FOLDER}", f"module{number}"
        functions = (
            f"def scale{each}(value):\n    # {seeded.randbytes(24).hex()}\n    return value * {each}\n\n\n"
            for each in range(seeded.randint(TESTS_PER_FILE, 3 * TESTS_PER_FILE))
        )
        write(f"tree/{folder}/{module}.py", "".join(functions))
        if number % FILES_PER_TEST_FILE == 0:
            tests = (
                f"def test_{each}():\n    assert scale{each}(2) == {2 * each}\n\n\n"
                for each in range(TESTS_PER_FILE)
            )
            write(f"tree/tests/test_{module}.py", f"from {folder}.{module} import *\n\n" + "".join(tests))


def main(files: int) -> None:
    source_tree(files)
    run("tar", "-cf", "tree.tar", "tree")
    for argv in (("init", "-q"), ("add", "."), ("commit", "-qm", "First"), ("gc", "-q")):
        run("git", *argv, cwd="tree")
    Path("tree/.git").rename("tree.git")
    shutil.rmtree("tree")
    run("pip", "download", "-q", "--only-binary=:all:", "--dest=wheels", *PYTHON_PACKAGES)
    write("app/package.json", json.dumps({"private": True, "devDependencies": {"vite": VITE}}))
    run("npm", "install", "--ignore-scripts", "--no-audit", "--cache=../npm", cwd="app")
    shutil.rmtree("app/node_modules")


if __name__ == "__main__":
    main(int(sys.argv[1]))
