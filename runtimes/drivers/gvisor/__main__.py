"""`python -m runtimes.drivers.gvisor FOLDER` puts gVisor in a new folder, for a container image.

A snapshot restores only under the build that took it, so the nodes of a pool must not each fetch their own.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from runtimes.base.tools import SetupError
from runtimes.drivers.gvisor import download, selection
from runtimes.images.builds import HELPERS, version_of

try:
    (folder := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        if url := download.archive_url():
            binary = download.fetch(url, download.published_checksum(url), Path(scratch))
            shutil.move(binary.with_name(HELPERS), folder)
        else:
            binary = selection.fetch_package(Path(scratch), print)
        shutil.move(binary, folder)
    print(f"gVisor {version_of(folder / 'runsc')} is in {folder}")
except SetupError as error:
    sys.exit(str(error))
