"""Checking that this machine can isolate sessions, and fetching what it lacks."""

from runtimes.base.findings import Finding
from runtimes.base.tools import SetupError
from runtimes.host.checks import examine
from runtimes.host.preparation import prepare, refuse_unfit_host, register

__all__ = ["Finding", "SetupError", "examine", "prepare", "refuse_unfit_host", "register"]
