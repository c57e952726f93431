import pytest

from tests.previews.support import PASSWORD, serve_app


@pytest.fixture
def owner(stack):
    return stack.member(stack.tenant(), password=PASSWORD)


@pytest.fixture
def app(session):
    """A session that serves tests/previews/app.py on port 8000."""
    return serve_app(session)
