# PYTHON_ARGCOMPLETE_OK
"""The `stockade` command. A command's module is imported only to run it, so that each starts quickly."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from stockade.cli import parsers

INTERRUPTED = 130


def parse(
    argv: Sequence[str] | None, *more_commands: Callable[[parsers.Command], None]
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="stockade",
        description="A self-hosted console that gives each AI agent session its own sandbox.",
        epilog="Settings are STOCKADE_* environment variables.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, target: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(target=target)
        return subparser

    for add_commands in (*more_commands, parsers.add_commands):
        add_commands(command)
    if "_ARGCOMPLETE" in os.environ:
        importlib.import_module("argcomplete").autocomplete(parser)
    return parser.parse_args(argv)


def run(arguments: argparse.Namespace) -> int:
    module, function = arguments.target.split(":")
    if module.startswith("stockade."):
        # httpx and httpcore load these if they can, which would double the time that a command takes.
        sys.modules.update(dict.fromkeys(("httpx._main", "anyio", "trio", "h2", "zstandard")))  # type: ignore[arg-type]
    try:
        return getattr(importlib.import_module(module), function)(arguments) or 0
    except KeyboardInterrupt:
        return INTERRUPTED


def main() -> int:
    return run(parse(None))
