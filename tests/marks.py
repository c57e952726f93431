import pytest


def soak(*values):
    """Parameters that run only with --full."""
    return [pytest.param(value, marks=pytest.mark.soak) for value in values]
