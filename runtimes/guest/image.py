"""What differs from one image to the next: its variables and its shell."""

import json
import os
from functools import cache

ENVIRONMENT_FILE = "/etc/stockade/environment-v1.json"
# The agent keeps the identity of the session's owner here, and each image's /etc/gitconfig includes it.
GIT_CONFIG_FILE = "/run/stockade/gitconfig"
HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"
BASH = "/bin/bash"


@cache
def environment() -> dict[str, str]:
    try:
        with open(ENVIRONMENT_FILE, "rb") as file:
            return dict(json.load(file))
    except (OSError, ValueError, TypeError):
        return {}


def shell() -> str:
    """Asked each time, since the session may install bash."""
    return next(filter(os.path.exists, (BASH, "/usr/bin/bash", "/usr/local/bin/bash")), "/bin/sh")
