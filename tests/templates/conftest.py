import pytest


@pytest.fixture
def stack(stack):
    """A test leaves no template in it."""
    yield stack
    for template in stack.operator.ok("GET", "/templates?limit=500")["items"]:
        stack.operator.ok("DELETE", f"/templates/{template['id']}")


@pytest.fixture
def manager(stack, owner):
    return stack.member(owner.tenant, "manager")


@pytest.fixture
def colleague(stack, owner):
    return stack.member(owner.tenant)
