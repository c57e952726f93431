# PYTHON_ARGCOMPLETE_OK
"""The `stockade` command with the server's commands added. Parsing them loads no Django."""

import argparse
import os
import sys
from collections.abc import Sequence

from console.cli.maintenance.image_arguments import add_actions
from runtimes.base.tools import SetupError
from runtimes.drivers import DRIVERS
from stockade.cli.main import parse, run
from stockade.cli.parsers import Command


def port_number(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError(f"a port is a number from 1 to 65535, not {text!r}")
    return int(text)


def seconds(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 86400:
        raise argparse.ArgumentTypeError(f"give whole seconds from 1 to 86400, not {text!r}")
    return int(text)


def add_server_commands(add: Command) -> None:
    def command(name: str, target: str, summary: str) -> argparse.ArgumentParser:
        return add(name, f"console.cli.{target}", summary)

    up = command("up", "serve.up:run", "Set up what is missing, then run web, node and worker.")
    web = command("web", "serve.web:run", "Run the web process alone.")
    for listener in (up, web):
        listener.add_argument(
            "--port",
            type=port_number,
            default=os.environ.get("STOCKADE_PORT") or "8000",
            help="default: STOCKADE_PORT, or 8000",
        )
        listener.add_argument(
            "--host",
            default=os.environ.get("STOCKADE_HOST") or "127.0.0.1",
            help="the address to listen on; default: STOCKADE_HOST, or 127.0.0.1",
        )
    up.add_argument("--keep-running", action="store_true", help="on exit, leave running sessions running")
    node = command("node", "serve.node:run", "Run the node alone. It needs root, unless it runs only docker.")
    node.add_argument(
        "--in-container",
        action="store_true",
        help="keep sandboxes within this privileged container's limits, and restart the node if it dies",
    )
    drain = command("drain", "serve.drain:run", "Have this machine's node drained, and wait for that.")
    drain.add_argument("--timeout", type=seconds, default=600, metavar="SECONDS", help="default: 600")
    command("worker", "serve.worker:run", "Run the background worker and its schedule alone.")
    command("token", "maintenance.access:print_token", "Print a new operator token.")
    login_link = command(
        "login-link", "maintenance.access:print_login_link", "Print a one-time sign-in link."
    )
    login_link.add_argument("username", metavar="USER")
    reset_factor = command(
        "reset-factor", "maintenance.access:reset_factor", "Remove a person's second factor."
    )
    reset_factor.add_argument("username", metavar="USER")
    rotate = command(
        "rotate-key", "maintenance.access:rotate_key", "Encrypt every credential under a new key."
    )
    rotate.add_argument(
        "--reseal",
        action="store_true",
        help="re-encrypt with the first key in the file, without creating a key",
    )
    keys = command(
        "keys", "maintenance.keys:run", "Create the keys and certificates for nodes on other machines."
    )
    keys.add_argument("folder", metavar="FOLDER", help="where to write the node and console folders")
    keys.add_argument("node_names", nargs="+", metavar="NAME", help="a host name or address of the node")
    keys.add_argument("--add", action="store_true", help="certify one more node, and change nothing else")
    command(
        "move",
        "maintenance.move:run",
        "Move the database into PostgreSQL, and uploads and artifacts into a bucket.",
    )
    backup = command(
        "backup",
        "maintenance.backup:back_up",
        "Copy all stored data into one file. Without a bucket it needs root.",
    )
    backup.add_argument("destination", metavar="DEST", help="a new file, or a folder to create it in")
    backup.add_argument("--without-store", action="store_true", help="leave out images, builds and agents")
    backup.add_argument("--without-key", action="store_true", help="leave out the key to the credentials")
    backup.add_argument("--without-objects", action="store_true", help="leave out what is in the bucket")
    backup.add_argument(
        "--force",
        action="store_true",
        help="end the processes that keep a session's memory from being saved; with a bucket, go on without "
        "what cannot be stored, and list it",
    )
    restore = command(
        "restore",
        "maintenance.backup:restore",
        "Fill an empty installation from a backup. Without a bucket it needs root.",
    )
    restore.add_argument("source", metavar="SRC", help="a backup, or a folder that holds one")
    restore.add_argument("--check", action="store_true", help="only verify the backup; needs no root")
    restore.add_argument("-i", "--identity", metavar="FILE", help="the secret key of an encrypted backup")
    restore.add_argument(
        "--adopt-objects",
        action="store_true",
        help="for a backup without objects: the bucket's prefix has them, and no other installation uses it",
    )
    restore.add_argument(
        "--force", action="store_true", help="go on if some of those are missing, and list them"
    )
    fetch_dump = command(
        "fetch-dump",
        "maintenance.fetch_dump:run",
        "Fetch a dump that was put in the bucket before a migration.",
    )
    fetch_dump.add_argument(
        "name", nargs="?", metavar="NAME", help="written to this folder; default: list them"
    )
    check = command(
        "check",
        "maintenance.check:run",
        "Test the running installation's isolation from inside real sessions.",
    )
    check.add_argument("classes", nargs="*", metavar="CLASS", help="a runtime class; default: all")
    check.add_argument("--output", default=".", metavar="FOLDER", help="for the reports; default: .")
    check.add_argument("--image", default="default", help="the image for the compatibility part")
    check.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=["sharing", "cancel", "resume", "restart", "compatibility"],
        help="a part to skip; may be repeated",
    )
    check.add_argument(
        "--interrupt",
        action="store_true",
        help="restart the node and fill the host even while other sessions are awake, which disturbs them",
    )
    doctor = command(
        "doctor",
        "maintenance.doctor:run",
        "Show what this host can run and enforce, and the fix for each gap.",
    )
    command(
        "upgrade-gvisor",
        "maintenance.upgrade_gvisor:run",
        "Install gVisor's latest release, for new sandboxes.",
    )
    image = command("image", "maintenance.image:run", "Build, import, list and remove images.")
    add_actions(image)
    bench = command(
        "bench", "maintenance.bench:run", "Benchmark a temporary installation against Docker and other peers."
    )
    bench.add_argument("names", nargs="*", metavar="NAME", help="such as create or resume; default: all")
    bench.add_argument("--output", default=".", metavar="FOLDER", help="where the reports go")
    bench.add_argument(
        "--scratch", default="/var/tmp", metavar="FOLDER", help="for temporary data; default: /var/tmp"
    )
    bench.add_argument(
        "--scale", type=float, default=1, help="scale down the rounds and sessions, such as 0.1"
    )
    bench.add_argument(
        "--compare",
        nargs="?",
        const="",
        metavar="FILE",
        help="fail if a ratio is worse than in this stockade-bench.json; default: the release's own",
    )
    for host in (image, up, node, doctor, bench):
        host.add_argument(
            "--runtime",
            action="append",
            choices=list(DRIVERS),
            help="a driver to run; may be repeated; default: STOCKADE_RUNTIMES, or gvisor",
        )


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv, add_server_commands)
    if chosen := getattr(arguments, "runtime", None):
        os.environ["STOCKADE_RUNTIMES"] = ",".join(chosen)
    try:
        return run(arguments)
    except SetupError as error:
        print(f"stockade: {error}", file=sys.stderr)
        return 1
