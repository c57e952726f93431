"""`stockade credentials`. Secrets come from files or stdin, never from arguments."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from stockade import Client, Credential
from stockade.cli.common import Failure, print_json, print_table, warn, with_client
from stockade.models import CredentialFields


def _fields(arguments: Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    fields = {name: given[name] for name in CredentialFields.__annotations__ if name in given}
    if "permissions" in fields:
        fields["permissions"] = dict(fields["permissions"])
    return fields | {
        name.removesuffix("_file"): _read(given[name]) for name in given if name.endswith("_file")
    }


def _read(path: str) -> str:
    try:
        return (sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Failure(f"{path} is not UTF-8 text. A private key must be in PEM or JSON.") from None


def _state(credential: Credential) -> str:
    return "stopped" if credential.renewal_stopped_at else "failing" if credential.renewal_error else "ready"


def _report(credential: Credential, arguments: Namespace) -> int:
    if arguments.json:
        print_json(credential.fields)
    else:
        print(f"{credential.name}: {_state(credential)}")
        if credential.unallowed_hosts:
            warn(f"No egress rule allows {', '.join(credential.unallowed_hosts)} yet.")
        if credential.renewal_error:
            warn(credential.renewal_error)
    return 1 if credential.renewal_error else 0


@with_client()
def ls(client: Client, arguments: Namespace) -> None:
    found = client.credentials()
    if arguments.json:
        print_json([each.fields for each in found])
        return
    rows = [
        (
            each.name,
            each.kind,
            _state(each),
            each.owner + " (shared)" * each.shared,
            each.env,
            ",".join(each.hosts),
        )
        for each in found
    ]
    print_table(("NAME", "KIND", "STATE", "OWNER", "VARIABLE", "HOSTS"), rows)


@with_client()
def add(client: Client, arguments: Namespace) -> int:
    fields = _fields(arguments)
    created = client.create_credential(arguments.name, kind=arguments.kind, env=arguments.env, **fields)
    return _report(created, arguments)


@with_client()
def change(client: Client, arguments: Namespace) -> int:
    return _report(client.change_credential(arguments.name, **_fields(arguments)), arguments)


@with_client()
def renew(client: Client, arguments: Namespace) -> int:
    return _report(client.renew_credential(arguments.name), arguments)


@with_client()
def rm(client: Client, arguments: Namespace) -> None:
    client.revoke_credential(arguments.name, owner=arguments.owner)
