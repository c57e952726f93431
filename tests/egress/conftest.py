import pytest

from tests.egress.support import add_credential
from tests.servers import Server


@pytest.fixture
def api(stack, owner):
    """A TLS server that the owner's tenant may reach."""
    with Server() as server:
        server.rule = stack.allow(owner.tenant, server)
        yield server


@pytest.fixture
def holder(owner, api):
    """A session with the credential `key`, in API_KEY, for that server."""
    add_credential(owner, api)
    return owner.session(credentials=["key"])
