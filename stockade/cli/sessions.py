"""`stockade new`, `ls`, `suspend`, `resume`, `recover`, `resize` and `rm`."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from stockade import Client, Session, SessionInfo
from stockade.cli.common import Failure, label, print_json, print_table, warn, with_client

LIMITS = ("cpus", "memory_mb", "disk_mb", "processes", "gpus")


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def session_options(arguments: Namespace) -> dict[str, Any]:
    """Empty ones are left out, so that a template's or a checkpoint's own apply."""
    collections = {
        "limits": given(arguments, *LIMITS),
        "env": dict(arguments.env),
        "labels": dict(arguments.label),
        "credentials": arguments.credential,
    }
    filled = {name: value for name, value in collections.items() if value}
    return filled | given(arguments, "image", "template", "runtime_class")


def lost_processes(info: SessionInfo) -> str:
    """Why its last start had files only, or nothing."""
    resume = info.last_resume if info.state == "running" else None
    return f"without its processes ({resume['reason']})" if resume and not resume["memory"] else ""


@with_client()
def new(client: Client, arguments: Namespace) -> None:
    session = client.create_session(
        priority="batch" if arguments.batch else "interactive",
        **session_options(arguments),
        **given(arguments, "name", "checkpoint", "idle_seconds"),
    )
    if arguments.json:
        print_json(session.info.fields)
    else:
        print(session.id)
        if lost := lost_processes(session.info):
            warn(f"It started {lost}.")


def _state(info: SessionInfo) -> str:
    if info.node_lost:
        return f"{info.state} (node lost)"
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


def summary(info: SessionInfo) -> str:
    return (
        f"{label(info.name) or info.id[:8]}: {', '.join(filter(None, (_state(info), lost_processes(info))))}"
    )


def _each(client: Client, arguments: Namespace, act: Callable[[Session], SessionInfo]) -> None:
    # All are found first, so that a misspelt name changes nothing.
    done = [act(session) for session in list(map(client.session, arguments.sessions))]
    if arguments.json:
        print_json([info.fields for info in done])
        return
    for info in done:
        print(summary(info))


@with_client()
def suspend(client: Client, arguments: Namespace) -> None:
    _each(client, arguments, lambda session: session.suspend(force=arguments.force))


@with_client()
def resume(client: Client, arguments: Namespace) -> None:
    _each(client, arguments, Session.resume)


@with_client()
def recover(client: Client, arguments: Namespace) -> None:
    def go_back(session: Session) -> SessionInfo:
        if (info := session.recover()).stored_at:
            when = f"{info.stored_at.astimezone():%Y-%m-%d %H:%M:%S}"
            warn(f"{label(info.name) or info.id[:8]} is back to its state of {when}.")
        return info

    _each(client, arguments, go_back)


@with_client()
def resize(client: Client, arguments: Namespace) -> None:
    session = client.session(arguments.session)
    changes: dict[str, Any] = {}
    if limits := given(arguments, *LIMITS):
        changes["limits"] = limits
    if arguments.env or arguments.unset_env:
        env = client.request("GET", f"/sessions/{session.id}/env")["env"] | dict(arguments.env)
        changes["env"] = {name: value for name, value in env.items() if name not in arguments.unset_env}
    if not changes:
        raise Failure("Give a limit or a variable to change, such as --memory-mb 2048.")
    info = session.change(allow_restart=arguments.allow_restart, **changes)
    if arguments.json:
        print_json(info.fields)
    else:
        shown = [name for name in LIMITS if info.limits.get(name)]
        print_table([name.upper() for name in shown], [[info.limits[name] for name in shown]])


@with_client()
def rm(client: Client, arguments: Namespace) -> None:
    _each(client, arguments, Session.delete)
