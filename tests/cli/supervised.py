"""Supervises shell scripts as `stockade up` does its processes: `supervised FOLDER direct|helper SCRIPT...`.

All is ready once FOLDER holds a file named `ready`.
"""

import sys
from functools import partial
from pathlib import Path

from console.cli.elevation import RootLauncher
from console.cli.output import say
from console.cli.serve.supervisor import Service, Supervisor
from console.common.children import spawn

if __name__ == "__main__":
    folder, route, *scripts = sys.argv[1:]
    services = []
    for number, script in enumerate(scripts):
        argv = ["sh", "-c", f"cd {folder}; {script}"]
        launch = RootLauncher(argv).launch if route == "helper" else partial(spawn, argv)
        services.append(Service(f"child{number}", launch, stop_seconds=2))
    supervisor = Supervisor(services, say)
    supervisor.stop_on_signals()
    try:
        if supervisor.start(Path(folder, "ready").exists):
            say("ready")
            supervisor.keep_running()
    finally:
        supervisor.stop()
