"""The tests of idleness and restarts, again on PostgreSQL and Redis."""

# ruff: noqa: F403
import pytest

from tests.lifecycle.test_idle import *
from tests.lifecycle.test_restart import *

pytestmark = pytest.mark.soak
