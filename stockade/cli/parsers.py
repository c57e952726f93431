"""The client commands' arguments."""

import argparse
from collections.abc import Callable
from typing import Any

Command = Callable[[str, str, str], argparse.ArgumentParser]


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write it as NAME=VALUE, not {text!r}")
    return name, value


def _session_names(**parsing: Any) -> list[str]:
    from stockade import Client, StockadeError

    try:
        return [each.info.name or each.id for each in Client(retry_seconds=0).sessions()]
    except StockadeError:
        return []


def _takes_session(parser: Any, name: str = "session", **options: Any) -> None:
    told = "its name, its id or the start of its id"
    parser.add_argument(name, metavar="SESSION", help=told, **options).completer = _session_names


def add_commands(command: Command) -> None:
    def client(name: str, target: str, summary: str) -> argparse.ArgumentParser:
        parser = command(name, f"stockade.cli.{target}", summary)
        parser.epilog = "It reads STOCKADE_URL, STOCKADE_TOKEN and, for an operator's token, STOCKADE_TENANT."
        parser.add_argument("--json", action="store_true", help="print JSON, errors too")
        return parser

    pairs: dict[str, Any] = {"action": "append", "type": _pair, "default": [], "metavar": "NAME=VALUE"}
    new = client("new", "sessions:new", "Create a session, and print its id.")
    new.add_argument("name", nargs="?", metavar="NAME")
    new.add_argument("--image")
    new.add_argument("--runtime-class")
    new.add_argument("--cpus", type=float)
    for name in ("--memory-mb", "--disk-mb", "--idle-seconds"):
        new.add_argument(name, type=int)
    new.add_argument("--env", "-e", **pairs)
    new.add_argument("--label", "-l", **pairs)
    new.add_argument("--credential", action="append", default=[], help="its name; may be repeated")
    new.add_argument("--batch", action="store_true", help="let interactive sessions go first")

    ls = client("ls", "sessions:ls", "List sessions, the newest first.")
    ls.add_argument("--all", "-a", action="store_true", help="include ended sessions")
    ls.add_argument("--label", "-l", **pairs)

    run = client("run", "run:run", "Run a command, show its output as it comes, and exit with its code.")
    run.add_argument("--cwd")
    run.add_argument("--env", "-e", **pairs)
    run.add_argument("--root", action="store_true")
    run.add_argument("--shell", metavar="NAME", help="a named shell, which keeps its directory and variables")
    run.add_argument("--timeout", type=float, metavar="SECONDS")
    run.add_argument("--no-stdin", "-n", action="store_true", help="do not pass on piped input")
    run.add_argument(
        "--raw", action="store_true", help="the exact bytes of its stdout, into a file or a pipe"
    )
    run.add_argument(
        "--file",
        "-f",
        metavar="PATH",
        help="read the command from this file, for one too long to be an argument",
    )
    _takes_session(run)
    run.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="one argument is run by bash; several are run directly",
    )

    attach = client("attach", "attach:attach", "Join the session's latest terminal, or open one.")
    _takes_session(attach)
    attach.add_argument("--new", action="store_true", help="open another terminal")
    attach.add_argument("--terminal", metavar="ID")
    attach.add_argument("--detach-key", default="]", metavar="KEY", help="pressed with Ctrl; default: ]")

    cp = client("cp", "copying:cp", "Copy a file or a folder into or out of a session.")
    cp.add_argument("source", metavar="SOURCE", help="a local path, or SESSION:PATH")
    cp.add_argument("destination", metavar="TARGET", help="SESSION:PATH, or a local path; may be a folder")

    forward = client("forward", "forward:forward", "Forward a local port to a server in the session.")
    _takes_session(forward)
    forward.add_argument(
        "ports", metavar="[LOCAL:]PORT", help="LOCAL is on 127.0.0.1, and 0 takes a free one"
    )

    suspend = client("suspend", "sessions:suspend", "Snapshot sessions, and free their memory.")
    suspend.add_argument(
        "--force", action="store_true", help="end the processes that block the snapshot or, failing that, all"
    )
    resume = client("resume", "sessions:resume", "Wake sessions.")
    rm = client("rm", "sessions:rm", "Delete sessions with their files. Their artifacts stay.")
    for parser in (suspend, resume, rm):
        _takes_session(parser, "sessions", nargs="+")

    artifacts = client(
        "artifacts", "artifacts:artifacts", "List artifacts, publish /output, or fetch approved ones."
    )
    _takes_session(artifacts, nargs="?")
    artifacts.add_argument(
        "--publish", action="store_true", help="first send the session's /output for review"
    )
    artifacts.add_argument("--wait", action="store_true", help="wait until pending artifacts are reviewed")
    artifacts.add_argument(
        "--download", metavar="FOLDER", help="download approved artifacts into this folder"
    )
    artifacts.add_argument("--state", choices=("pending", "approved", "rejected", "withdrawn", "superseded"))

    completion = command(
        "completion", "stockade.cli.completion:run", "Print the code that completes this command in a shell."
    )
    completion.add_argument("shell", choices=("bash", "zsh", "fish"))
