"""`stockade template`."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from stockade import Client, Template
from stockade.cli.common import Failure, print_json, print_table, warn, with_client
from stockade.cli.sessions import given, session_options


def _show(template: Template, arguments: Namespace) -> None:
    if arguments.json:
        print_json(template.fields)
        return
    print(f"{template.name}: {template.state}{', shared' if template.shared else ''}")
    if template.notice:
        warn(template.notice)


def _follow(client: Client, template: Template, arguments: Namespace) -> None:
    try:
        for line in client.build_log(template):
            print(line, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    except KeyboardInterrupt:
        warn(f"The build goes on. To cancel it: stockade template rm {template.id}")
        raise
    _show(client.wait_for_build(template), arguments)


def _steps_in(path: str) -> list[Any]:
    try:
        steps = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise Failure(f"{path} is not JSON: {error}.") from None
    if not isinstance(steps, list):
        raise Failure(f"{path} must hold a list of steps.")
    return steps


@with_client()
def build(client: Client, arguments: Namespace) -> None:
    if not (steps := [*(_steps_in(arguments.file) if arguments.file else []), *arguments.steps]):
        raise Failure("Give the steps with --run, --run-as-root, --start or --file.")
    template = client.start_build(
        arguments.name,
        steps,
        inputs=list(map(client.upload, arguments.input)),
        memory=not arguments.files_only,
        **session_options(arguments),
        **given(arguments, "timeout_seconds"),
    )
    if arguments.detach:
        _show(template, arguments)
    else:
        _follow(client, template, arguments)


@with_client()
def save(client: Client, arguments: Namespace) -> None:
    session = client.session(arguments.session)
    if arguments.checkpoint:
        if arguments.files_only:
            raise Failure("A template keeps all that its checkpoint has. Leave out --files-only.")
        template = client.create_template(arguments.name, session.find_checkpoint(arguments.checkpoint))
    else:
        checkpoint = session.checkpoint(memory=not arguments.files_only)
        try:
            template = client.create_template(arguments.name, checkpoint)
        finally:
            client.delete_checkpoint(checkpoint)
    _show(template, arguments)


@with_client()
def ls(client: Client, arguments: Namespace) -> None:
    found = client.templates()
    if arguments.json:
        print_json([each.fields for each in found])
        return
    rows = [
        (
            each.id,
            each.name,
            f"{each.state} (files only)" if each.memory is False else each.state,
            each.maker,
            "yes" if each.shared else "no",
            f"{each.created_at.astimezone():%Y-%m-%d %H:%M}",
        )
        for each in found
    ]
    print_table(("ID", "NAME", "STATE", "MAKER", "SHARED", "CREATED"), rows)


@with_client()
def log(client: Client, arguments: Namespace) -> None:
    _follow(client, client.template(arguments.template), arguments)


@with_client()
def share(client: Client, arguments: Namespace) -> None:
    _show(client.share_template(arguments.template), arguments)


@with_client()
def unshare(client: Client, arguments: Namespace) -> None:
    _show(client.share_template(arguments.template, False), arguments)


@with_client()
def rm(client: Client, arguments: Namespace) -> None:
    client.delete_template(arguments.template)
