"""Runs before runc, and gives each container, build step and `docker exec` the gateway's proxy and CA.

Docker never learns of either, so neither ends up in an image.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress

from runtimes.guest import proxy
from runtimes.guest.boot import RUN_FOLDER
from runtimes.guest.streams import Message

# The session's address on Docker's default bridge. Containers on other bridges can reach it too.
BRIDGE = "172.17.0.1"
CONTAINERS = "/var/lib/docker/containers"
# Linux refuses to start a program with a variable of 128 KiB.
MAX_NAMES = 1000
_NETWORKS_WITHOUT_NAMES = ("bridge", "host", "none")
# A container's /dev is in memory, so its mount points stay out of the layers that a build commits.
_FILES = "/dev/.stockade"
_COPIES = f"{RUN_FOLDER}/docker/files"


def add_gateway(runc_argv: list[str]) -> None:
    is_exec = "--process" in runc_argv
    path = runc_argv[runc_argv.index("--process" if is_exec else "--bundle") + 1]
    path = path if is_exec else f"{path}/config.json"
    with open(path, "rb") as file:
        document = json.load(file)
    process = document if is_exec else document["process"]
    process["env"] = environment(
        process.get("env") or [], sorted(set(container_names(CONTAINERS)))[:MAX_NAMES]
    )
    if not is_exec:
        _copy_files()
        options = ["bind", "ro"]
        document["mounts"].append(
            {"source": _COPIES, "destination": _FILES, "type": "bind", "options": options}
        )
    with open(path, "w") as file:
        json.dump(document, file)


def environment(own: list[str], neighbours: list[str]) -> list[str]:
    """A container's own variables win, in either case of letters, so it can name a proxy of its own."""
    added = {name: _inside(value) for name, value in proxy.ENVIRONMENT.items()}
    for name in ("http_proxy", "https_proxy"):
        added[name] = added[name.upper()] = f"http://{BRIDGE}:{proxy.PORT}"
    direct = [added["no_proxy"], BRIDGE, "172.17.0.0/16", "host.docker.internal", *neighbours]
    added["no_proxy"] = added["NO_PROXY"] = ",".join(direct)
    taken = {variable.partition("=")[0].upper() for variable in own}
    return own + [f"{name}={value}" for name, value in added.items() if name.upper() not in taken]


def container_names(folder: str) -> Iterator[str]:
    """The names by which containers reach each other. The gateway would refuse them."""
    for container in os.listdir(folder):
        # It may be half made, or half removed.
        with suppress(OSError), open(f"{folder}/{container}/config.v2.json", "rb") as file:
            settings: Message = json.load(file)
            for name, network in (settings["NetworkSettings"]["Networks"] or {}).items():
                if name not in _NETWORKS_WITHOUT_NAMES:
                    yield from (settings["Name"].removeprefix("/"), *(network["Aliases"] or ()))


def _copy_files() -> None:
    """The files that the variables name. Their own folder cannot be shared, since it holds sudo's socket."""
    os.makedirs(_COPIES, exist_ok=True)
    for path in {value.split()[-1] for value in proxy.ENVIRONMENT.values() if _inside(value) != value}:
        with open(path) as source, open(draft := f"{_COPIES}/.{os.getpid()}", "w") as copy:
            copy.write(_inside(source.read()))
        os.rename(draft, f"{_COPIES}/{os.path.basename(path)}")


def _inside(text: str) -> str:
    return text.replace(f"{RUN_FOLDER}/", f"{_FILES}/").replace(f"{os.path.dirname(__file__)}/", f"{_FILES}/")
