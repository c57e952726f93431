from functools import partial

import pytest

from tests.conftest import SHARED_SETTINGS
from tests.scale.services import ObjectStore, Postgres, Redis
from tests.scale.spread import Spread


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def object_store():
    with ObjectStore() as server:
        yield server


@pytest.fixture(scope="module")
def installation(postgres, redis):
    with Spread(postgres, redis, **SHARED_SETTINGS) as running:
        yield running


@pytest.fixture
def new_stack(postgres):
    with Redis() as own:
        yield partial(Spread, postgres, own)
