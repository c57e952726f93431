"""The two users that workloads run as."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from runtimes.guest import image
from runtimes.guest.streams import Message, Refused

WORKSPACE = "/workspace"
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Account(NamedTuple):
    name: str
    uid: int
    home: str
    path: str

    def environment(self) -> dict[str, str]:
        path = self.path.replace(_SYSTEM_PATH, image.environment().get("PATH", _SYSTEM_PATH))
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name, "PATH": path}


USER = Account("user", 1000, "/home/user", f"/home/user/.local/bin:{_SYSTEM_PATH}")
ROOT = Account("root", 0, "/root", _SYSTEM_PATH)
# In a container the agent is the user itself, and can be nobody else.
UNPRIVILEGED = os.getuid() != 0


def account_named(name: str) -> Account:
    for account in (USER, ROOT):
        if name in (account.name, f"#{account.uid}"):
            if account is ROOT and UNPRIVILEGED:
                raise Refused("root_not_allowed", "This sandbox has no root.")
            return account
    raise Refused("unknown_user", f"There is no user {name!r}: choose user or root.")


@contextmanager
def acting_as(account: Account) -> Iterator[None]:
    """Touch files with an account's rights. It needs no new process, so it works when the table is full."""
    if UNPRIVILEGED:
        yield
        return
    os.setegid(account.uid)
    os.seteuid(account.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def acting_for(request: Message) -> AbstractContextManager[None]:
    return acting_as(account_named(request.get("user", USER.name)))


@contextmanager
def switched_to(account: Account) -> Iterator[None]:
    """Switch to the account, to start a child as it. It may then signal the agent, so keep it short."""
    if UNPRIVILEGED:
        yield
        return
    os.setresgid(account.uid, account.uid, 0)
    os.setresuid(account.uid, account.uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
