"""The real worker and schedule around a reconciler that only counts its runs, in the file `ticks`."""

import os
from pathlib import Path

from console.cli.serve.worker import work
from console.worker.application import app

DATA = Path(os.environ["STOCKADE_DATA"])


@app.task(name="sessions.tasks.reconcile")
def count():
    with (DATA / "ticks").open("a") as ticks:
        ticks.write(".")


if __name__ == "__main__":
    app.conf.imports = []
    work(app, on_ready=lambda: None)
