"""Calls about kernels, and about the results of the commands that run code in them."""

from typing import Literal
from uuid import UUID

from msgspec import Struct

from runtimes.protocol.messages import SessionRequest
from runtimes.protocol.programs import Program


class Cell(Program, tag="cell", kw_only=True):
    """Runs its input in the kernel of that name. `cwd` applies if that starts the kernel."""

    kernel: str


class Results(Struct):
    """Either what was given to `KeepRendered`, or the records as the sandbox wrote them."""

    # How many bytes of records it wrote.
    total: int
    rendered: bytes = b""
    records: bytes = b""


class ReadResults(SessionRequest[Results]):
    command: UUID
    max_bytes: int


class KeepRendered(SessionRequest[None]):
    """Stored with the command's output, unless a rollback has changed `total` meanwhile."""

    command: UUID
    total: int
    rendered: bytes


class KernelList(Struct):
    # The directory of each, by name.
    kernels: dict[str, str] = {}
    error: Literal["", "not_found", "refused"] = ""
    detail: str = ""


class ManageKernels(SessionRequest[KernelList]):
    """Replies with the kernels that there are afterwards."""

    action: Literal["list", "create", "restart", "delete"]
    name: str = ""
    cwd: str = ""
