"""`stockade token` and `stockade login-link`. Scripts capture their output, so it is the value alone."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings

from console.cli import data_folder
from console.cli.startup import start_django
from runtimes.layout import Layout
from runtimes.storage.tools import SetupError
from sessions.errors import Refusal


def print_token(arguments: Namespace) -> None:
    start_django(Layout.from_environment())
    from sessions.tokens import issue_operator_token

    with _refusal_as_one_line():
        print(issue_operator_token())


def print_login_link(arguments: Namespace) -> None:
    layout = Layout.from_environment()
    data_folder.claim(layout)
    data_folder.recall_address(layout)
    start_django(layout)
    print(login_link(arguments.username))


def login_link(username: str) -> str:
    from sessions.signin import issue_login_link

    with _refusal_as_one_line():
        return f"{settings.PUBLIC_URL}/login/link/{issue_login_link(username)}"


@contextmanager
def _refusal_as_one_line() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise SetupError(str(refusal)) from refusal
