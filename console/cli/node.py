"""`stockade node`. It runs as root, so it must not import Django."""

import os
import signal
import sys
from argparse import Namespace

from console.cli import data_folder
from console.cli.output import say
from runtimes.host import prepare
from runtimes.layout import Layout
from runtimes.node.daemon import serve


def run(arguments: Namespace) -> None:
    layout = Layout.from_environment()
    os.umask(0o022)
    # Unwinding removes a half-built image; the daemon installs its own handler later.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    owner = data_folder.create(layout).st_uid
    data_folder.take_lock(layout, "node", shared=True, wait=True)
    serve(layout, prepare(layout, say), client_uid=owner)
