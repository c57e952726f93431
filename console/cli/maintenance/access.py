"""`stockade token`, `login-link`, `reset-factor` and `rotate-key`. Scripts capture the first two."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings

from console.cli.startup import start_django
from console.common import data_folder, services
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from sessions.core.errors import Refusal


def print_token(arguments: Namespace) -> None:
    start_django(Layout.from_environment())
    from sessions.people.tokens import issue_operator_token

    with _refusal_as_one_line():
        print(issue_operator_token())


def print_login_link(arguments: Namespace) -> None:
    layout = Layout.from_environment()
    data_folder.claim(layout)
    data_folder.load_address(layout)
    start_django(layout)
    print(login_link(arguments.username))


def reset_factor(arguments: Namespace) -> None:
    start_django(Layout.from_environment())
    from sessions.core.actors import SYSTEM
    from sessions.people import second_factor, users

    with _refusal_as_one_line():
        user = users.person_for(SYSTEM, arguments.username)
        second_factor.reset_factor(user, actor=SYSTEM)
    print(f"{user.name} has no second factor now, and is signed out of every browser.")


def rotate_key(arguments: Namespace) -> None:
    start_django(Layout.from_environment())
    from sessions.core import vault
    from sessions.core.actors import SYSTEM

    with _refusal_as_one_line():
        if arguments.reseal:
            print(f"Credentials encrypted under the file's first key: {vault.reseal(actor=SYSTEM)}")
        elif services.is_set(services.NODE):
            raise SetupError(
                "Other machines may have copies of the key, and would lack a new one. "
                "Add it to every copy and use --reseal, as docs/scaling.md describes."
            )
        else:
            print(f"Credentials encrypted under a new key: {vault.rotate_key(actor=SYSTEM)}")


def login_link(username: str) -> str:
    from sessions.people.signin import issue_login_link

    with _refusal_as_one_line():
        return f"{settings.PUBLIC_URL}/login/link/{issue_login_link(username)}"


@contextmanager
def _refusal_as_one_line() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise SetupError(str(refusal)) from refusal
