"""Checking that this machine can isolate sessions, and fetching what it lacks."""

from runtimes.findings import Finding
from runtimes.host.checks import examine
from runtimes.host.preparation import enrol, prepare, refuse_unfit_host
from runtimes.storage.tools import SetupError

__all__ = ["Finding", "SetupError", "enrol", "examine", "prepare", "refuse_unfit_host"]
