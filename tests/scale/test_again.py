"""The tests of admission, lifecycle and revocation, again on PostgreSQL and Redis with the node reached by TLS."""

# ruff: noqa: F401, F403
from tests.capacity.conftest import capacity
from tests.capacity.test_queue import *
from tests.capacity.test_quotas import *
from tests.egress.conftest import api, holder
from tests.egress.test_revocation import *
from tests.lifecycle.test_sessions import *
from tests.lifecycle.test_suspend import *
