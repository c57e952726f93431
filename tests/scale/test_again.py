"""Tests of admission, lifecycle and revocation, again on PostgreSQL and Redis with the node reached by TLS."""

# ruff: noqa: F401, F403
from tests.capacity.conftest import capacity
from tests.capacity.test_quotas import *
from tests.egress.conftest import api, holder
from tests.egress.test_revocation import (
    test_a_long_poll_gives_nothing_to_a_token_revoked_meanwhile,
    test_a_lost_token_or_share_cannot_wake_a_session_by_an_open_tab,
    test_on_a_running_session,
)
from tests.lifecycle.test_sessions import *
from tests.lifecycle.test_suspend import test_commands_and_suspensions_may_race
