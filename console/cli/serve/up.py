"""`stockade up`: the whole installation under one command."""

import http.client
import os
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from django.conf import settings

from console.cli.elevation import RootLauncher
from console.cli.maintenance.access import login_link
from console.cli.output import say
from console.cli.serve.supervisor import Service, Supervisor
from console.cli.startup import start_django
from console.common import data_folder
from console.common.children import Process, spawn, stockade_command
from console.server.listening import connectable, listen
from runtimes import drivers
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.host import refuse_unfit_host
from runtimes.protocol.client import NodeClient
from runtimes.protocol.errors import NodeError
from runtimes.protocol.node import GetProcessInfo, ProcessInfo
from sessions.core.errors import Refusal

if TYPE_CHECKING:
    from sessions.models import User

EARLIER_PROCESS_SECONDS = 15
NODE_RETURN_SECONDS = 20
NODE_STOP_SECONDS = 30
UNHEALTHY_SECONDS = 60
SUDO_NOTICE = (
    "The node needs root for volumes, cgroups and sandboxes, so it alone runs through sudo.\n"
    "The web process and the worker run as you."
)


def run(arguments: Namespace) -> None:
    layout = Layout.from_environment()
    refuse_unfit_host()
    data_folder.claim(layout)
    if data_folder.take_lock(layout, "up") is None:
        raise SetupError(
            f"Stockade is already running on {layout.data}. "
            "For a second installation, set STOCKADE_DATA and --port."
        )
    _wait_for_earlier_processes(layout)
    # Better now than after a password and a minute of building.
    listen(arguments.host, arguments.port).close()
    data_folder.set_address(arguments.host, arguments.port)
    # The children have another working folder, and the node has another home.
    os.environ.update(STOCKADE_DATA=str(layout.data), STOCKADE_IMAGES=str(layout.images))
    operator = start_django(layout)
    data_folder.save_address(layout)

    node = Service("node", _node_launcher(), stop_seconds=NODE_STOP_SECONDS)
    web = Service("web", partial(spawn, stockade_command("web")))
    worker = Service("worker", partial(spawn, stockade_command("worker")))
    supervisor = Supervisor([node, web, worker], say)
    supervisor.stop_on_signals()
    say("Starting Stockade. The first start builds the default image, which can take a few minutes.")
    try:
        if not supervisor.start(Readiness(layout, [web, worker], arguments.host, arguments.port)):
            return
        _print_welcome(operator)
        supervisor.keep_running()
        say("Stopping")
        supervisor.stop(web, worker)
        if arguments.keep_running:
            say("Running sessions stay running. The next start adopts them.")
        else:
            _suspend_sessions(layout, supervisor)
    finally:
        supervisor.stop()


def _wait_for_earlier_processes(layout: Layout) -> None:
    """The children of an `up` that was killed take a moment to exit."""
    if data_folder.is_locked(layout, "backup") and data_folder.is_locked(layout, "node"):
        raise SetupError(f"A backup of {layout.data} is under way. Start again when it has finished.")
    deadline = time.monotonic() + EARLIER_PROCESS_SECONDS
    for name in ("web", "worker", "node"):
        if data_folder.is_locked(layout, name):
            say(f"Waiting for an earlier {name} process to exit")
        while data_folder.is_locked(layout, name):
            if time.monotonic() > deadline:
                raise SetupError(f"`stockade {name}` is already running on {layout.data}. Stop it first.")
            time.sleep(0.1)


def _node_launcher() -> Callable[[], Process]:
    if os.geteuid() == 0 or not drivers.need_root():
        return partial(spawn, stockade_command("node"))
    say(SUDO_NOTICE)
    return RootLauncher(stockade_command("node")).launch


class Readiness:
    """True once sessions can be created. The node may take any time, since it may be building an image."""

    def __init__(self, layout: Layout, services: list[Service], host: str, port: int) -> None:
        self._layout = layout
        self._services = services
        self._address = (connectable(host), port)
        self._deadline: float | None = None

    def __call__(self) -> bool:
        listening = all(data_folder.is_ready(self._layout, each.name, each.pid) for each in self._services)
        if not listening or not _node_info(self._layout):
            return False
        problem = _class_error() or self._health_error()
        self._deadline = self._deadline or time.monotonic() + UNHEALTHY_SECONDS
        if problem and time.monotonic() > self._deadline:
            raise SetupError(f"Every process is running, but sessions cannot be created: {problem}")
        return problem is None

    def _health_error(self) -> str | None:
        try:
            with closing(http.client.HTTPConnection(*self._address, timeout=5)) as connection:
                connection.request("GET", "/healthz", headers={"Host": "localhost"})
                response = connection.getresponse()
                body = response.read(300)
                # Only a running installation can delete the sessions that fill its disk.
                ready = response.status == 200 or b"host_disk_full" in body
                return None if ready else f"{response.status} {body!r}"
        except (OSError, http.client.HTTPException) as error:
            return str(error)


def _class_error() -> str | None:
    """Asked before /healthz, so that web logs no warning during the seconds that a cluster is checked."""
    from sessions.catalog import available

    try:
        return available.current().runtime_class(None).unavailable
    except Refusal as refusal:
        return refusal.detail


def _node_info(layout: Layout) -> ProcessInfo | None:
    try:
        return NodeClient(layout.node_socket).call(GetProcessInfo(), timeout=5)
    except NodeError:
        return None


def _print_welcome(operator: "User") -> None:
    say(f"\nStockade is running at {settings.PUBLIC_URL}")
    if operator.last_login is None:
        say(f"Sign in with this link, which works once:\n\n  {login_link(operator.username)}\n")
    else:
        say(f"For a new sign-in link, run: stockade login-link {operator.username}\n")


def _suspend_sessions(layout: Layout, supervisor: Supervisor) -> None:
    from sessions.lifecycle.operations import suspend_all

    say("Suspending running sessions")
    # The node may be between a crash and its restart.
    deadline = time.monotonic() + NODE_RETURN_SECONDS
    while not _node_info(layout) and time.monotonic() < deadline:
        supervisor.restart_exited()
        time.sleep(0.1)
    if (own := _own_node(layout)) is None:
        return
    for session, message in suspend_all(own, reason="shutdown"):
        say(f"Session {session.pk} is still running, and the next start adopts it: {message}")


def _own_node(layout: Layout) -> str | None:
    """Among several it is known by its disk. It may have been removed, or added under any name."""
    from sessions.nodes.node import LOCAL, all_nodes

    if not settings.HAS_BUCKET:
        return LOCAL
    if (info := _node_info(layout)) is None:
        say("The node does not answer. Its sessions are frozen when its lease ends.")
        return None
    return next((node.name for node in all_nodes() if node.disk_id == info.disk_id), None)
