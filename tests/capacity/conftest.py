import pytest


@pytest.fixture
def capacity(stack):
    """Sets the host's capacity for one test."""
    yield lambda **limits: stack.operator.ok("PATCH", "/capacity", **limits)
    stack.operator.ok("PATCH", "/capacity", max_running=None, cpus=None, memory_mb=None)
