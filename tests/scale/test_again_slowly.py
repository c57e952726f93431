"""The slower tests of admission, lifecycle and revocation, again on PostgreSQL and Redis."""

# ruff: noqa: F401, F403
import pytest

from tests.capacity.conftest import capacity
from tests.capacity.test_queue import *
from tests.egress.conftest import api, holder
from tests.egress.test_revocation import *
from tests.lifecycle.test_idle import *
from tests.lifecycle.test_restart import *
from tests.lifecycle.test_suspend import *

pytestmark = pytest.mark.soak
