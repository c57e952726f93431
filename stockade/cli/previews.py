"""`stockade ports` and `preview`."""

from argparse import Namespace
from datetime import UTC, datetime, timedelta

from stockade import Client, Preview
from stockade.cli.common import Failure, print_json, print_table, warn, with_client


@with_client()
def ports(client: Client, arguments: Namespace) -> None:
    session = client.session(arguments.session)
    found = session.ports()
    if arguments.json:
        print_json([each.fields for each in found])
        return
    print_table(("PORT", "COMMAND"), [(each.port, each.command) for each in found])
    if session.info.state != "running":
        warn(f"The session is {session.info.state}. Only a running session's ports are listed.")


@with_client()
def preview(client: Client, arguments: Namespace) -> None:
    if arguments.port is None and (arguments.link or arguments.expires is not None):
        raise Failure("--link and --expires need a port.")
    session = client.session(arguments.session)
    if arguments.revoke:
        session.revoke_preview(arguments.revoke)
    elif arguments.port is None:
        _list(session.previews(), arguments)
    else:
        expiry = _expiry(arguments.expires)
        made = session.preview(
            arguments.port, access="link" if arguments.link else "members", expires_at=expiry
        )
        if arguments.json:
            print_json(made.fields)
            return
        print(made.url)
        if arguments.link:
            undo = f"stockade preview {session.id[:8]} --revoke {made.id}"
            warn(f"Anyone with this link can open it until {_until(made)}. To end it sooner: {undo}")


def _expiry(seconds: int | None) -> datetime | None:
    try:
        return None if seconds is None else datetime.now(UTC) + timedelta(seconds=seconds)
    except OverflowError:
        raise Failure("--expires is too far off.") from None


def _until(found: Preview) -> str:
    return f"{found.expires_at.astimezone():%Y-%m-%d %H:%M}" if found.expires_at else "-"


def _list(found: list[Preview], arguments: Namespace) -> None:
    if arguments.json:
        print_json([each.fields for each in found])
        return
    rows = [(each.id, each.port or "any", each.access, _until(each), each.url or "-") for each in found]
    print_table(("ID", "PORT", "ACCESS", "EXPIRES", "URL"), rows)
