import pytest


@pytest.fixture
def owner(stack):
    return stack.member(stack.tenant("reviewed"))


@pytest.fixture
def reviewer(stack, owner):
    return stack.member(owner.tenant, "reviewer")
