"""`stockade node`. It runs as root, so it must not import Django."""

import logging.config
import os
import signal
import sys
from argparse import Namespace

from console.cli.output import say
from console.cli.serve.container import supervise_node
from console.common import data_folder, logs
from runtimes.base.descriptors import NODE_DESCRIPTORS, set_descriptor_limit
from runtimes.base.errors import Unsupported
from runtimes.base.layout import Layout
from runtimes.base.node_settings import NodeSettings
from runtimes.host import SetupError, prepare, register
from runtimes.node.daemon import serve
from runtimes.node.first_start import fetch_default_image
from runtimes.protocol import tls

logger = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    set_descriptor_limit(NODE_DESCRIPTORS)
    layout = Layout.from_environment()
    logging.config.dictConfig(logs.configuration())
    logging.captureWarnings(True)
    os.umask(0o022)
    if arguments.in_container:
        supervise_node(layout)
        return
    # Unwinding removes a half-built image; the daemon installs its own handler later.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    address = tls.address_to_listen_on()
    owner = data_folder.create(layout).st_uid
    data_folder.take_lock(layout, "node", shared=True, wait=True)
    progress = logger.info if logs.chosen_format() == "json" else say
    if address and (seconds := NodeSettings.from_environment().image_wait_seconds):
        fetch_default_image(layout.images, address, seconds, progress)
    try:
        runtimes = prepare(layout, progress)
        register(layout, runtimes)
        logger.info("The host is prepared, and the node is starting")
        serve(layout, runtimes, client_uid=owner, address=address)
    except Unsupported as error:
        raise SetupError(str(error)) from error
