"""What a confined Python child is started with."""

import os
import sys


def environment() -> dict[str, str]:
    """Only where to import from, since our own environment may hold secrets."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
