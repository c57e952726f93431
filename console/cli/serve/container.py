"""`stockade node --in-container`. A container ends with its first process, and would take the sandboxes."""

import logging
import os
from pathlib import Path

from console.cli.serve.supervisor import Service, Supervisor
from console.common import children
from runtimes.base.errors import Unsupported
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.drivers import cgroups, container
from runtimes.host.preparation import refuse_unfit_host

STOP_SECONDS = 20

logger = logging.getLogger(__name__)


def supervise_node(layout: Layout) -> None:
    refuse_unfit_host()
    hierarchy = cgroups.detect()
    try:
        path = container.take_cgroup(hierarchy, Path("/proc/self/cgroup").read_text())
        container.add_loop_devices()
        container.make_sys_writable()
    except (Unsupported, OSError) as error:
        raise SetupError(f"The node needs a privileged container of its own. {error}") from error
    env = os.environ | {container.CGROUP_VARIABLE: path}
    node = Service("node", lambda: children.spawn(children.stockade_command("node"), env), STOP_SECONDS)
    supervisor = Supervisor([node], logger.info)
    supervisor.stop_on_signals()
    # The last container may have been killed.
    layout.node_socket.unlink(missing_ok=True)
    try:
        if supervisor.start(layout.node_socket.exists):
            supervisor.keep_running()
    finally:
        supervisor.stop()
        container.kill_sandboxes(hierarchy, path)
