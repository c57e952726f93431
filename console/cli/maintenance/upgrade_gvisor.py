"""`stockade upgrade-gvisor`."""

import os
from argparse import Namespace

from console.cli.elevation import run_as_root
from console.cli.output import say
from console.common.children import stockade_command
from runtimes.base.layout import Layout
from runtimes.drivers.gvisor import host


def run(arguments: Namespace) -> int:
    layout = Layout.from_environment()
    if os.geteuid() != 0:
        return run_as_root(stockade_command("upgrade-gvisor"), layout)
    os.umask(0o022)
    build = host.upgrade(layout, say)
    say(f"New sandboxes now get gVisor {build.version}.")
    say("Existing sessions keep their build until you move them, under Admin, Images and builds.")
    return 0
