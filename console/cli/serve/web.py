"""`stockade web`."""

from argparse import Namespace

from console.cli.startup import start_django
from console.common import data_folder
from console.server import serve
from runtimes.base.descriptors import CONSOLE_DESCRIPTORS, set_descriptor_limit
from runtimes.base.layout import Layout


def run(arguments: Namespace) -> None:
    set_descriptor_limit(CONSOLE_DESCRIPTORS)
    layout = Layout.from_environment()
    data_folder.set_address(arguments.host, arguments.port)
    start_django(layout)
    data_folder.take_lock(layout, "web", shared=True, wait=True)

    def on_listening() -> None:
        data_folder.save_address(layout)
        data_folder.mark_ready(layout, "web")

    serve(arguments.host, arguments.port, on_listening)
