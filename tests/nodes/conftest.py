from functools import partial

import pytest

from tests.conftest import SHARED_SETTINGS
from tests.nodes.fleet import Fleet
from tests.scale.conftest import object_store, postgres, redis  # noqa: F401
from tests.scale.services import Redis


@pytest.fixture(scope="module")
def installation(postgres, redis, object_store):  # noqa: F811
    with Fleet(postgres, redis, object_store, **SHARED_SETTINGS) as running:
        yield running


@pytest.fixture
def new_fleet(postgres, object_store):  # noqa: F811
    """Makes an installation for one test, which may destroy its nodes."""
    with Redis() as own:
        yield partial(Fleet, postgres, own, object_store, **SHARED_SETTINGS)
