"""`python -m runtimes.host` prepares the host and the store, and starts nothing."""

import sys
from functools import partial

from runtimes.base.layout import Layout
from runtimes.host import SetupError, prepare

try:
    prepare(Layout.from_environment(), partial(print, flush=True))
except SetupError as error:
    sys.exit(str(error))
