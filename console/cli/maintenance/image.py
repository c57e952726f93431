"""`stockade image`: reads its input as the caller, then uses sudo to change the store."""

import argparse
import getpass
import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from console.cli.elevation import run_as_root
from console.cli.maintenance import image_actions
from console.common import data_folder
from runtimes import drivers
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.images import oci, recipes
from runtimes.images.image_store import check_name


def run(arguments: argparse.Namespace) -> int:
    layout, request = Layout.from_environment(), _request(arguments)
    if layout.images.is_relative_to(layout.data):
        # Made by root, it would lock its owner out.
        data_folder.create(layout)
    if not _needs_sudo(layout):
        return image_actions.execute(request)
    # It may hold a password, so it must not be on sudo's command line.
    os.environ[image_actions.REQUEST_VARIABLE] = json.dumps(request)
    return run_as_root([sys.executable, "-m", image_actions.__name__], layout)


def _needs_sudo(layout: Layout) -> bool:
    if os.geteuid() == 0:
        return False
    try:
        return (layout.images / "images").stat().st_uid != os.geteuid()
    except PermissionError:
        return True
    except OSError:
        return drivers.need_root()


def _request(arguments: argparse.Namespace) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if "name" in arguments:
        check_name(arguments.name)
        fields["name"] = arguments.name
    if arguments.action == "build":
        recipe = Path(arguments.recipe) if arguments.recipe else recipes.shipped(arguments.name)
        fields["recipe"] = to_builtins(recipes.read(recipe))
    elif arguments.action == "import":
        fields |= {"source": asdict(_source(arguments)), "max_bytes": arguments.max_mb * 2**20}
    elif arguments.action == "collect":
        fields["forget"] = [str(Path(folder).resolve()) for folder in arguments.forget]
    return {"action": arguments.action, "json": arguments.json, "fields": fields}


def _source(arguments: argparse.Namespace) -> oci.Source:
    """Root has another working folder and another home, so every path is made absolute."""
    reference = arguments.source
    if reference.startswith(oci.FILE_TRANSPORTS):
        transport, _, rest = reference.partition(":")
        path, colon, tag = rest.partition(":")
        reference = f"{transport}:{os.path.abspath(os.path.expanduser(path))}{colon}{tag}"
    if arguments.authfile and not os.path.isfile(arguments.authfile):
        raise SetupError(f"There is no file {arguments.authfile}.")
    docker_login = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    places = (arguments.authfile, os.environ.get("REGISTRY_AUTH_FILE"), docker_login)
    return oci.Source(
        reference,
        username=arguments.username,
        password=_password() if arguments.username else "",
        authfile=next((os.path.abspath(path) for path in places if path and os.path.isfile(path)), ""),
        insecure=arguments.insecure,
        engine=os.environ.get("STOCKADE_DOCKER_HOST") or os.environ.get("DOCKER_HOST", ""),
    )


def _password() -> str:
    with suppress(EOFError):
        if password := getpass.getpass() if sys.stdin.isatty() else sys.stdin.readline().rstrip("\r\n"):
            return password
    raise SetupError("--username needs a password, typed or on standard input.")
