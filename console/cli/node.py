"""`stockade node`. It runs as root, so it must not import Django."""

import logging
import os
import signal
import sys
from argparse import Namespace

from console.cli import data_folder
from console.cli.output import say
from runtimes.contract import Unsupported
from runtimes.host import SetupError, prepare
from runtimes.layout import Layout
from runtimes.node.daemon import serve


def run(arguments: Namespace) -> None:
    layout = Layout.from_environment()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    os.umask(0o022)
    # Unwinding removes a half-built image; the daemon installs its own handler later.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    owner = data_folder.create(layout).st_uid
    data_folder.take_lock(layout, "node", shared=True, wait=True)
    try:
        serve(layout, prepare(layout, say), client_uid=owner)
    except Unsupported as error:
        raise SetupError(str(error)) from error
