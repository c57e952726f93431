"""`stockade new`, `ls`, `suspend`, `resume` and `rm`."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from stockade import Client, Session, SessionInfo
from stockade.cli.common import label, print_json, print_table, with_client


def _given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


@with_client()
def new(client: Client, arguments: Namespace) -> None:
    session = client.create_session(
        limits=_given(arguments, "cpus", "memory_mb", "disk_mb"),
        env=dict(arguments.env),
        labels=dict(arguments.label),
        credentials=arguments.credential,
        priority="batch" if arguments.batch else "interactive",
        **_given(arguments, "name", "image", "runtime_class", "idle_seconds"),
    )
    if arguments.json:
        print_json(session.info.fields)
    else:
        print(session.id)


def _state(info: SessionInfo) -> str:
    more = f"number {info.queue_position}" if info.queue_position else info.kept == "files" and "files only"
    return f"{info.state} ({more})" if more else info.state


@with_client()
def ls(client: Client, arguments: Namespace) -> None:
    every: dict[str, Any] = {"states": ()} if arguments.all else {}
    found = [session.info for session in client.sessions(labels=dict(arguments.label), **every)]
    if arguments.json:
        print_json([info.fields for info in found])
        return
    rows = [
        (
            info.id[:8],
            info.name,
            _state(info),
            info.owner,
            info.image,
            f"{info.created_at.astimezone():%Y-%m-%d %H:%M}",
        )
        for info in found
    ]
    print_table(("ID", "NAME", "STATE", "OWNER", "IMAGE", "CREATED"), rows)


def _each(client: Client, arguments: Namespace, act: Callable[[Session], SessionInfo]) -> None:
    # All are found first, so that a misspelt name changes nothing.
    done = [act(session) for session in list(map(client.session, arguments.sessions))]
    if arguments.json:
        print_json([info.fields for info in done])
        return
    for info in done:
        resume = info.last_resume if info.state == "running" else None
        lost = f", without its processes ({resume['reason']})" if resume and not resume["memory"] else ""
        print(f"{label(info.name) or info.id[:8]}: {_state(info)}{lost}")


@with_client()
def suspend(client: Client, arguments: Namespace) -> None:
    _each(client, arguments, lambda session: session.suspend(force=arguments.force))


@with_client()
def resume(client: Client, arguments: Namespace) -> None:
    _each(client, arguments, Session.resume)


@with_client()
def rm(client: Client, arguments: Namespace) -> None:
    _each(client, arguments, Session.delete)
