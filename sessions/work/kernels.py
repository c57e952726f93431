"""A session's kernels. The sandbox keeps them, so they follow it into copies and rollbacks."""

import re

from runtimes.protocol.kernels import KernelList, ManageKernels
from sessions.core import access, audit, validation
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.lifecycle import operations
from sessions.models import Session
from sessions.nodes.node import node_of

DEFAULT = "default"
NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


def check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise Invalid("kernel", "It must be a letter or digit, then up to 63 letters, digits or . _ -")
    return name


def _manage(session: Session, request: ManageKernels, actor: Actor) -> KernelList:
    if request.action != "list" and not NAME.fullmatch(request.name):
        raise access.not_found("kernel")
    found = operations.while_awake(session, lambda: node_of(session).call(request), actor=actor)
    if found.error == "not_found":
        raise access.not_found("kernel")
    if found.error:
        raise Invalid("kernel", found.detail)
    return found


def list_kernels(session: Session, *, actor: Actor) -> dict[str, str]:
    """The directory of each, by name. It wakes the session."""
    return _manage(session, ManageKernels(session.id, "list"), actor).kernels


def create_kernel(session: Session, name: str, cwd: str, *, actor: Actor) -> None:
    """Give it a directory. It starts with its first execution."""
    validation.argument("cwd", cwd, validation.MAX_PATH_BYTES)
    _manage(session, ManageKernels(session.id, "create", check_name(name), cwd), actor)
    audit.record("kernel_created", session, actor=actor, kernel=name)


def restart_kernel(session: Session, name: str, *, actor: Actor) -> None:
    """Like deleting it, but it keeps its name and directory."""
    _manage(session, ManageKernels(session.id, "restart", name), actor)
    audit.record("kernel_restarted", session, actor=actor, kernel=name)


def delete_kernel(session: Session, name: str, *, actor: Actor) -> None:
    """End it, even in the middle of a cell."""
    _manage(session, ManageKernels(session.id, "delete", name), actor)
    audit.record("kernel_deleted", session, actor=actor, kernel=name)
