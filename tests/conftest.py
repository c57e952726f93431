import os
import signal

import pytest
from django.db import connection

from sessions.core import locks

pytest.register_assert_rewrite("tests.client", "tests.stack")

from tests.cluster.fixtures import beside_cluster, cluster  # noqa: E402, F401
from tests.docker_engine import docker_engine  # noqa: E402, F401
from tests.kernels import session_with_kernel  # noqa: E402
from tests.microvm import emulation  # noqa: E402, F401
from tests.stack import Stack  # noqa: E402

SHARED_SETTINGS = {
    "FREEZE_SECONDS": 1,
    "SNAPSHOT_RETRY_SECONDS": 2,
    "CROWDED_IDLE_SECONDS": 3,
    # Tests fill the host with held sessions, to look at the queue for as long as they need.
    "MIN_RUN_SECONDS": 600,
}
# These go first, or one worker would still be at them when the others have finished.
SLOW_FILES = {
    *("test_chaos.py", "test_fuzz.py", "test_every_page.py", "test_web_project.py"),
    *("test_from_release_1.py", "test_from_release_2.py", "test_services.py", "test_weakened.py"),
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the soak tests")


def pytest_configure(config):
    # A run in the background inherits an ignored SIGINT, and would pass that on to commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["STOCKADE_GVISOR_URL"] = "none"
    config.addinivalue_line("markers", "soak: too slow for CI, so it runs only with --full")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]


@pytest.fixture(autouse=True)
def _strict_locks(monkeypatch):
    """The `db` fixture wraps a whole test in one transaction, in which no lock would ever be given up."""

    def held():
        own = [block for block in connection.atomic_blocks if not block._from_testcase]
        since = set(connection.savepoint_ids[: len(connection.savepoint_ids) - len(own) + 1]) - {None}
        return [
            each
            for savepoints, each, _ in connection.run_on_commit
            if isinstance(each, locks._Held) and (own == connection.atomic_blocks or since <= savepoints)
        ]

    monkeypatch.setattr(locks, "STRICT", True)
    monkeypatch.setattr(locks, "_held", held)


@pytest.fixture(scope="session")
def installation():
    with Stack(**SHARED_SETTINGS) as running:
        yield running


@pytest.fixture
def new_stack():
    """Makes an installation for one test. tests/scale replaces this, to run the same test on real services."""
    return Stack


@pytest.fixture
def stack(installation):
    """The shared installation. A test leaves it with no session, and with no error in its log."""
    logged = len(installation.log)
    yield installation
    operator = installation.operator
    states = "".join(
        f"&state={state}"
        for state in ("queued", "starting", "running", "suspending", "suspended", "resuming")
    )
    for session in operator.ok("GET", f"/sessions?limit=500{states}")["items"]:
        assert operator.ok("DELETE", f"/sessions/{session['id']}")["state"] == "ended"
    assert "Traceback" not in installation.log[logged:], installation.log[logged:][:20_000]


@pytest.fixture
def owner(stack):
    """A member of a new tenant with open exports."""
    return stack.member(stack.tenant())


@pytest.fixture
def session(owner):
    return owner.session()


@pytest.fixture
def notebook(owner):
    """A session that has ipykernel."""
    return session_with_kernel(owner)
