"""Adds to an imported image what a session expects: its user, its mount points and its own variables."""

import json
import shlex

from runtimes.base.tools import Progress, SetupError
from runtimes.guest.image import ENVIRONMENT_FILE
from runtimes.images.default_image import FILES, ROOT_FOLDERS, USER_FOLDERS, USER_ID
from runtimes.images.tree import Node, Tree

MAX_ENVIRONMENT_BYTES = 32 * 1024
MAX_EDITED_BYTES = 2**20
SHARED_FILES = ("etc/hostname", "etc/hosts", "etc/resolv.conf", "tmp/.keep")
SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def provision(tree: Tree, variables: list[str], progress: Progress) -> None:
    for path in (*USER_FOLDERS, *ROOT_FOLDERS, "run/stockade", "proc", "sys", "dev"):
        owner = USER_ID if path in USER_FOLDERS else 0
        if path in (*USER_FOLDERS, "input") and (covered := tree.find(path)) and covered.children:
            progress(f"Leaving out the image's /{path}: each session has its own")
        tree.put(path, Node("folder", uid=owner, gid=owner))
    for path in ("tmp", "var/tmp"):
        tree.folder(path).mode = 0o1777
    for path in ("root", "usr/local/bin"):
        tree.folder(path)
    for path in SHARED_FILES:
        tree.write(path, FILES[path])
    shell = "/bin/bash" if tree.find("bin/bash") else "/bin/sh"
    user = f"user:x:{USER_ID}:{USER_ID}::/home/user:{shell}"
    _add_account(tree, "etc/passwd", root=f"root:x:0:0:root:/root:{shell}", user=user)
    _add_account(tree, "etc/group", root="root:x:0:", user=f"user:x:{USER_ID}:")
    git_config = _text_of(tree, "etc/gitconfig").removeprefix(FILES["etc/gitconfig"])
    tree.write("etc/gitconfig", FILES["etc/gitconfig"] + git_config)
    _add_environment(tree, variables)


def _text_of(tree: Tree, path: str) -> str:
    node = tree.find(path)
    if node and node.size > MAX_EDITED_BYTES:
        raise SetupError(f"The image's /{path} has more than {MAX_EDITED_BYTES} bytes.")
    return node.read().decode(errors="surrogateescape") if node else ""


def _add_account(tree: Tree, path: str, *, root: str, user: str) -> None:
    """Ours comes before another with its id, since a look-up takes the first."""
    lines = _text_of(tree, path).splitlines()
    root = next((line for line in lines if line.startswith("root:")), root)
    others = [line for line in lines if not line.startswith(("root:", "user:"))]
    tree.write(path, "\n".join([root, user, *others]) + "\n")


def _add_environment(tree: Tree, variables: list[str]) -> None:
    if len(json.dumps(variables)) > MAX_ENVIRONMENT_BYTES:
        raise SetupError(f"The image's variables have more than {MAX_ENVIRONMENT_BYTES} bytes.")
    environment = {}
    for variable in variables:
        name, equals, value = variable.partition("=")
        if not name or not equals or "\0" in variable:
            raise SetupError(f"The image's variable {variable[:200]!r} is not NAME=value.")
        environment[name] = value
    folders = [*filter(None, environment.get("PATH", "").split(":")), *SYSTEM_PATH]
    environment["PATH"] = ":".join(dict.fromkeys(folders))
    tree.write(ENVIRONMENT_FILE, json.dumps(environment))
    # /etc/profile sets a PATH of its own in a terminal.
    profile = f"export PATH={shlex.quote(environment['PATH'])}\n{FILES['etc/profile.d/stockade.sh']}"
    tree.write("etc/profile.d/stockade.sh", profile)
