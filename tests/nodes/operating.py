"""What the tests of draining and of loss both do to a fleet."""

from contextlib import contextmanager

from tests.client import eventually
from tests.pages.checks import accessibility_violations, sideways_overflows
from tests.pages.support import DESKTOP, PHONE


def act(fleet, name, action):
    return fleet.operator.ok("POST", f"/nodes/{name}/{action}")


@contextmanager
def only_on(fleet, name):
    """Whatever starts meanwhile starts there."""
    others = [node["name"] for node in fleet.operator.ok("GET", "/nodes")["items"] if node["name"] != name]
    act(fleet, name, "uncordon")
    eventually(lambda: fleet.node(name)["answers"])
    for other in others:
        act(fleet, other, "cordon")
    yield
    for other in others:
        act(fleet, other, "uncordon")


def assert_usable(page):
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        assert accessibility_violations(page) + sideways_overflows(page) == []
