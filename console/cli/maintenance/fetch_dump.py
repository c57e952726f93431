"""`stockade fetch-dump`: the copy that was put in the bucket before a migration. It opens no database."""

import os
from argparse import Namespace
from pathlib import Path

from console.cli import database_copies
from console.cli.output import say
from console.cli.startup import load_django
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.protocol.errors import NodeError


def run(arguments: Namespace) -> None:
    layout = Layout.from_environment()
    load_django(layout)
    if not isinstance(copies := database_copies.of(layout), database_copies.BucketCopies):
        raise SetupError(f"Without both PostgreSQL and a bucket, the copies are in {layout.database_copies}.")
    try:
        names = copies.names()
        if arguments.name is None:
            say("\n".join(names) or "The bucket has no dumps.")
        elif arguments.name not in names:
            raise SetupError(
                f"The bucket has no dump named {arguments.name}. Run this with no name for a list."
            )
        elif os.path.lexists(arguments.name):
            raise SetupError(f"{arguments.name} already exists. Move it away.")
        else:
            copies.fetch(arguments.name, Path(arguments.name))
            say(f"Wrote {arguments.name}. It is not encrypted.")
    except NodeError as error:
        raise SetupError(error.detail) from error
    except OSError as error:
        raise SetupError(f"The dump was not fetched: {error}") from error
