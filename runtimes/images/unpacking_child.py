"""The process that unpacks a tenant's image, so that its layers cannot take the node's memory or time.

It prints lines of JSON: `error`, or `size_bytes` and `write_bytes`, after which it waits for a line.
"""

import json
import os
import resource
import signal
import sys
from pathlib import Path

from runtimes.base import syscalls
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.images.tenant_images import TenantImage

MAX_MEMORY_BYTES = 2 * 2**30
_SET_PARENT_DEATH_SIGNAL = 1


def _reserve(size_bytes: int, write_bytes: int) -> None:
    print(json.dumps({"size_bytes": size_bytes, "write_bytes": write_bytes}), flush=True)
    if not sys.stdin.readline():
        sys.exit(1)


def main(data: str, store: str, key: str, salt: str) -> None:
    # The next node begins the import again, in the same folder.
    syscalls.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    os.nice(10)
    try:
        TenantImage(Layout(Path(data), Path(store)), key).unpack(salt, _reserve)
        return
    except SetupError as error:
        cause = str(error)
    except OSError as error:
        cause = f"The image's files could not be written: {error.strerror}."
    except MemoryError:
        cause = f"The image's list of files needs more than {MAX_MEMORY_BYTES // 2**30} GiB of memory."
    print(json.dumps({"error": cause}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
