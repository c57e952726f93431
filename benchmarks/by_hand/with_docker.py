"""`stockade bench ARGS`, for a machine with no Docker engine: it starts the tests' private one."""

import os
import sys

from console.cli.main import main
from tests import host_programs
from tests.docker_engine import private_engine

with private_engine() as url:
    os.environ.update(STOCKADE_DOCKER_HOST=url, PATH=host_programs.search_path())
    sys.exit(main(["bench", *sys.argv[1:]]))
