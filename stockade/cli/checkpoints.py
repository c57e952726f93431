"""`stockade checkpoint`, `rollback` and `fork`."""

from argparse import Namespace

from stockade import Client, Session
from stockade.cli.common import Failure, print_json, print_table, warn, with_client
from stockade.cli.sessions import lost_processes, summary


@with_client()
def checkpoint(client: Client, arguments: Namespace) -> None:
    session = client.session(arguments.session)
    if arguments.list:
        _list(session, arguments)
        return
    if not arguments.delete:
        found = session.checkpoint(arguments.name, memory=not arguments.files_only)
    elif arguments.name:
        client.delete_checkpoint(found := session.find_checkpoint(arguments.name))
    else:
        raise Failure("Name the checkpoint to delete.")
    if arguments.json:
        print_json(found.fields)
        return
    print(found.id)
    if not (found.memory or arguments.files_only or arguments.delete):
        warn(f"The checkpoint has files only. {found.files_only_reason}")


def _list(session: Session, arguments: Namespace) -> None:
    found = session.checkpoints()
    if arguments.json:
        print_json([each.fields for each in found])
        return
    rows = [
        (
            each.id,
            each.name,
            "memory and files" if each.memory else "files only",
            each.size_bytes,
            f"{each.created_at.astimezone():%Y-%m-%d %H:%M}",
        )
        for each in found
    ]
    print_table(("ID", "NAME", "KEEPS", "BYTES", "CREATED"), rows)


@with_client()
def rollback(client: Client, arguments: Namespace) -> None:
    session = client.session(arguments.session)
    info = session.rollback(arguments.checkpoint, memory=not arguments.files_only)
    if arguments.json:
        print_json(info.fields)
        return
    print(summary(info))
    if saved := [each for each in session.checkpoints() if each.kind == "before_rollback"]:
        warn(f"To undo this: stockade rollback {info.id[:8]} {saved[0].id[:8]}")


@with_client()
def fork(client: Client, arguments: Namespace) -> None:
    copies = client.session(arguments.session).fork(
        arguments.count,
        checkpoint=arguments.checkpoint,
        memory=not arguments.files_only,
        labels=dict(arguments.label) or None,
        credentials=arguments.credential,
    )
    if arguments.json:
        print_json([each.info.fields for each in copies])
        return
    for each in copies:
        print(each.id)
        if each.info.state != "running" or lost_processes(each.info):
            warn(summary(each.info))
