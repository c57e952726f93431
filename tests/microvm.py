"""The tests' microVMs run on software emulation, so that they need no KVM."""

import os

import pytest

from runtimes.drivers.microvm.qemu import EMULATION


@pytest.fixture
def emulation(monkeypatch):
    """For a driver in this process. A Stack takes MICROVM_EMULATION=1."""
    monkeypatch.setitem(os.environ, EMULATION, "1")
