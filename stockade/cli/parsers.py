"""The client commands' arguments."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

Command = Callable[[str, str, str], argparse.ArgumentParser]


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write it as NAME=VALUE, not {text!r}")
    return name, value


_PAIRS: dict[str, Any] = {"action": "append", "type": _pair, "default": [], "metavar": "NAME=VALUE"}
_JSON = "print JSON, errors too"
_CREDENTIAL_LISTS = {
    "host": "hosts",
    "method": "methods",
    "path": "paths",
    "swap-in": "swap_in",
    "repository": "repositories",
}
_CREDENTIAL_TEXTS = (
    *("username", "token-url", "client-id", "client-auth", "scope", "audience", "resource", "issuer"),
    *("subject", "key-id", "app-id", "installation-id", "api-url", "access-key-id", "role-arn", "region"),
)


def _step(fields: dict[str, Any], command: str) -> dict[str, Any]:
    return {"command": command, **fields}


def _session_names(**parsing: Any) -> list[str]:
    from stockade import Client, StockadeError

    try:
        return [each.info.name or each.id for each in Client(retry_seconds=0).sessions()]
    except StockadeError:
        return []


def _takes_session(parser: Any, name: str = "session", **options: Any) -> None:
    told = "its name, its id or the start of its id"
    parser.add_argument(name, metavar="SESSION", help=told, **options).completer = _session_names


def _takes_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpus", type=float)
    for name in ("--memory-mb", "--disk-mb", "--processes", "--gpus"):
        parser.add_argument(name, type=int)
    parser.add_argument("--env", "-e", **_PAIRS)


def _takes_session_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image")
    parser.add_argument("--template", "-t", help="start from this template")
    parser.add_argument("--runtime-class")
    _takes_limits(parser)
    parser.add_argument("--label", "-l", **_PAIRS)
    parser.add_argument("--credential", action="append", default=[], help="its name; may be repeated")


def _actions(parser: argparse.ArgumentParser, module: str, *, required: bool = True) -> Command:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=required)

    def action(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(target=f"stockade.cli.{module}:{function}")
        # Or its default would undo a --json that came before the action.
        subparser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=_JSON)
        return subparser

    return action


def _add_checkpoint_commands(client: Command) -> None:
    told = "its name, its id or the start of its id"
    checkpoint = client(
        "checkpoint", "checkpoints:checkpoint", "Save a session's memory and files, and print the id."
    )
    _takes_session(checkpoint)
    checkpoint.add_argument("name", nargs="?", default="", metavar="NAME")
    choice = checkpoint.add_mutually_exclusive_group()
    choice.add_argument("--files-only", action="store_true", help="leave out memory and processes")
    choice.add_argument("--list", action="store_true", help="list the session's checkpoints instead")
    choice.add_argument("--delete", action="store_true", help="delete the checkpoint NAME instead")

    rollback = client("rollback", "checkpoints:rollback", "Take a session back to one of its checkpoints.")
    _takes_session(rollback)
    rollback.add_argument("checkpoint", metavar="CHECKPOINT", help=told)
    rollback.add_argument("--files-only", action="store_true", help="save the present without its memory")

    fork = client("fork", "checkpoints:fork", "Copy a session with its processes, and print each copy's id.")
    _takes_session(fork)
    fork.add_argument("--count", "-n", type=int, default=1)
    fork.add_argument("--checkpoint", help=f"copy this checkpoint of the session: {told}")
    fork.add_argument("--files-only", action="store_true", help="leave out memory and processes")
    fork.add_argument("--label", "-l", **_PAIRS)
    choice = fork.add_mutually_exclusive_group()
    choice.add_argument("--credential", action="append", help="grant only this one; may be repeated")
    choice.add_argument("--no-credentials", action="store_const", const=[], dest="credential")


def _add_code_and_preview_commands(client: Command) -> None:
    code = client(
        "code", "code:code", "Run Python in a kernel that keeps its variables, and save its charts."
    )
    _takes_session(code)
    code.add_argument("code", nargs="?", metavar="CODE", help="by default, standard input")
    code.add_argument("--file", "-f", metavar="PATH", help="read the code from this file")
    code.add_argument("--kernel", default="default", metavar="NAME", help="each name has its own variables")
    code.add_argument("--restart", action="store_true", help="first end the kernel, with its variables")
    code.add_argument("--timeout", type=float, metavar="SECONDS")
    code.add_argument("--charts", metavar="FOLDER", help="where to save images; default: the current folder")

    _takes_session(client("ports", "previews:ports", "List the ports on which a session's programs listen."))

    preview = client("preview", "previews:preview", "Print the URL of a session's web app, or list previews.")
    _takes_session(preview)
    choice = preview.add_mutually_exclusive_group()
    choice.add_argument("port", nargs="?", type=int, metavar="PORT", help="without one, list the previews")
    choice.add_argument("--revoke", metavar="ID", help="end this preview instead")
    preview.add_argument("--link", action="store_true", help="for anyone who has it; by default for a day")
    preview.add_argument("--expires", type=int, metavar="SECONDS", help="end it after this long")


def _add_template_commands(client: Command) -> None:
    action = _actions(client("template", "templates:ls", "Make and manage templates."), "templates")
    build = action("build", "build", "Build a template from steps, and follow its log.")
    build.add_argument("name", metavar="NAME")
    steps: dict[str, Any] = {"action": "append", "dest": "steps", "default": [], "metavar": "COMMAND"}
    for flag, fields, summary in (
        ("--run", {}, "a step; they run in the order given"),
        ("--run-as-root", {"user": "root"}, "a step that root runs"),
        ("--start", {"background": True}, "a step that stays running in the template, such as a server"),
    ):
        build.add_argument(flag, type=partial(_step, fields), help=summary, **steps)
    build.add_argument("--file", "-f", metavar="PATH", help="a JSON list of steps, which run first")
    build.add_argument(
        "--input", action="append", default=[], metavar="PATH", help="a local file to provide in /input"
    )
    _takes_session_options(build)
    build.add_argument("--timeout", type=int, metavar="SECONDS", dest="timeout_seconds")
    build.add_argument("--detach", "-d", action="store_true", help="do not wait for the build")

    save = action("save", "save", "Make a template from a session, or from one of its checkpoints.")
    save.add_argument("name", metavar="NAME")
    _takes_session(save)
    save.add_argument("checkpoint", nargs="?", metavar="CHECKPOINT")
    for parser in (build, save):
        parser.add_argument("--files-only", action="store_true", help="leave out memory and processes")

    action("ls", "ls", "List templates.")
    for name, summary in (
        ("log", "Follow a template's build log."),
        ("share", "As a manager, let every member use a template."),
        ("unshare", "As a manager, make a template its maker's own again."),
        ("rm", "Delete a template, or cancel its build."),
    ):
        action(name, name, summary).add_argument("template", metavar="TEMPLATE", help="its name or its id")


def _add_image_commands(client: Command) -> None:
    images = client("images", "images:ls", "List images, or import one for your tenant.")
    action = _actions(images, "images", required=False)
    fetch = action("import", "import_image", "As a manager, import an image from a registry.")
    fetch.add_argument("name", metavar="NAME")
    fetch.add_argument("source", metavar="SOURCE", help="docker://HOST/NAME:TAG")
    fetch.add_argument("--credential", help="the name of one that holds the registry's login")
    fetch.add_argument("--detach", "-d", action="store_true", help="do not wait for the import")
    action("ls", "ls", "List images.")
    rm = action("rm", "rm", "As a manager, delete an image, or stop its import.")
    rm.add_argument("image", metavar="IMAGE", help="its name or its id")


def _takes_credential_fields(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--shared", action=argparse.BooleanOptionalAction, help="for managers")
    for flag, name in _CREDENTIAL_LISTS.items():
        parser.add_argument(f"--{flag}", dest=name, metavar="VALUE", action="append", help="may be repeated")
    parser.add_argument("--permission", dest="permissions", action="append", type=_pair, metavar="NAME=LEVEL")
    for flag in _CREDENTIAL_TEXTS:
        parser.add_argument(f"--{flag}")
    # Every local user can read a command's arguments.
    for flag in ("secret", "client-secret", "refresh-token", "private-key", "secret-access-key"):
        parser.add_argument(f"--{flag}-file", metavar="FILE", help="- for stdin")


def _add_credential_commands(client: Command) -> None:
    credentials = client("credentials", "credentials:ls", "List, add, change or revoke credentials.")
    action = _actions(credentials, "credentials", required=False)
    add = action("add", "add", "Add a credential. Exits with 1 if it was stored but got no token.")
    add.add_argument("--kind", default="static", choices=("static", "oauth2", "jwt", "github_app", "aws"))
    add.add_argument("--env", help="the variable that holds the placeholder")
    _takes_credential_fields(add)
    _takes_credential_fields(action("set", "change", "Change a credential, or rotate its secret."))
    action("ls", "ls", "List credentials.")
    action("renew", "renew", "Try a failing renewal again now.").add_argument("name", metavar="NAME")
    rm = action("rm", "rm", "Revoke a credential.")
    rm.add_argument("name", metavar="NAME")
    rm.add_argument("--owner", help="as a manager, whose it is")


def add_commands(command: Command) -> None:
    def client(name: str, target: str, summary: str) -> argparse.ArgumentParser:
        parser = command(name, f"stockade.cli.{target}", summary)
        parser.epilog = "It reads STOCKADE_URL, STOCKADE_TOKEN and, for an operator's token, STOCKADE_TENANT."
        parser.add_argument("--json", action="store_true", help=_JSON)
        return parser

    new = client("new", "sessions:new", "Create a session, and print its id.")
    new.add_argument("name", nargs="?", metavar="NAME")
    _takes_session_options(new)
    new.add_argument("--checkpoint", metavar="ID", help="start from this checkpoint")
    new.add_argument("--idle-seconds", type=int)
    new.add_argument("--batch", action="store_true", help="let interactive sessions go first")

    ls = client("ls", "sessions:ls", "List sessions, the newest first.")
    ls.add_argument("--all", "-a", action="store_true", help="include ended sessions")
    ls.add_argument("--label", "-l", **_PAIRS)

    run = client("run", "run:run", "Run a command, show its output as it comes, and exit with its code.")
    run.add_argument("--cwd")
    run.add_argument("--env", "-e", **_PAIRS)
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

    ssh = client("ssh", "ssh:ssh", "Log in over ssh or, as its ProxyCommand, carry a connection.")
    choice = ssh.add_mutually_exclusive_group(required=True)
    _takes_session(choice, nargs="?")
    choice.add_argument("--config", action="store_true", help="print the settings for ~/.ssh/config")
    ssh.add_argument("--token-file", metavar="PATH", help="read the token from here, as an editor must")

    suspend = client("suspend", "sessions:suspend", "Snapshot sessions, and free their memory.")
    suspend.add_argument(
        "--force", action="store_true", help="end the processes that block the snapshot or, failing that, all"
    )
    resume = client("resume", "sessions:resume", "Wake sessions.")
    rm = client("rm", "sessions:rm", "Delete sessions with their files. Their artifacts stay.")
    recover = client(
        "recover", "sessions:recover", "Put sessions whose node is lost back to their last stored state."
    )
    for parser in (suspend, resume, recover, rm):
        _takes_session(parser, "sessions", nargs="+")

    resize = client("resize", "sessions:resize", "Change a session's limits or variables.")
    _takes_session(resize)
    _takes_limits(resize)
    resize.add_argument("--unset-env", action="append", default=[], metavar="NAME")
    resize.add_argument(
        "--allow-restart", action="store_true", help="end its processes if the change needs it"
    )

    _add_code_and_preview_commands(client)
    _add_checkpoint_commands(client)
    _add_template_commands(client)
    _add_image_commands(client)
    _add_credential_commands(client)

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
