"""`stockade bench`."""

import json
import os
import platform
import re
import signal
from argparse import Namespace
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks import (
    comparison,
    concurrency,
    copies,
    installation,
    latencies,
    neighbours,
    publishing,
    real_work,
    reconciliation,
    report,
    terminals,
)
from benchmarks.environment import Environment
from benchmarks.peers import Docker
from benchmarks.sampling import PeerUnavailable
from console.cli.output import say
from runtimes import drivers
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError

BENCHMARKS = {
    each.__name__: each
    for each in (
        *(real_work.work, reconciliation.reconciliation, latencies.create, latencies.commands),
        *(latencies.resume, latencies.resume_large, latencies.frozen, copies.copies),
        *(terminals.echo, terminals.flood, concurrency.idle, concurrency.storm, concurrency.throughput),
        *(neighbours.neighbours, publishing.publishing, concurrency.asleep),
    )
}


def run(arguments: Namespace) -> int:
    if unknown := set(arguments.names) - set(BENCHMARKS):
        raise SetupError(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(BENCHMARKS)}.")
    if not 0 < arguments.scale <= 1:
        raise SetupError("--scale must be above 0, and at most 1.")
    if drivers.enabled()[0] != "gvisor":
        raise SetupError("The benchmark measures gVisor, so name that runtime first. Others may follow it.")
    # Read first: it may be the file that this run writes over.
    compared = arguments.compare is not None
    earlier = comparison.ratios_in(Path(arguments.compare or comparison.RECORDED)) if compared else {}
    layout = Layout.from_environment()
    if os.geteuid() != 0:
        raise SetupError(
            f"It runs runsc itself, so it needs root: sudo STOCKADE_IMAGES={layout.images} stockade bench"
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        (output := Path(arguments.output)).mkdir(parents=True, exist_ok=True)
        Path(arguments.scratch).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot make {error.filename}: {error.strerror}.") from None
    say("Starting an installation for the benchmark")
    with installation.temporary(Path(arguments.scratch).resolve(), layout.images) as running:
        docker: Docker | PeerUnavailable
        try:
            docker = Docker(running.layout)
        except PeerUnavailable as missing:
            docker = missing
        found: dict[str, Any] = {"format": 1, "setting": _describe(running, docker), "rows": []}
        for name in dict.fromkeys(arguments.names or BENCHMARKS):
            say(f"Measuring {name}")
            with ExitStack() as cleanup:
                found["rows"] += BENCHMARKS[name](Environment(running, docker, arguments.scale, cleanup))
            # After each, so that a long run that is stopped has something to show.
            (output / "stockade-bench.json").write_text(json.dumps(found, indent=1))
            (output / "stockade-bench.md").write_text(report.markdown(found))
            (output / "stockade-bench.svg").write_text(report.plot(found))
            running.member.delete_all()
    print(report.markdown(found))
    regressed = False
    if compared:
        changes, regressed = comparison.compare(earlier, comparison.ratios_in(output / "stockade-bench.json"))
        print(changes)
    return int(regressed or any(row["own"]["failures"] for row in found["rows"]))


def _describe(running: installation.Installation, docker: Docker | PeerUnavailable) -> dict[str, str]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    build, options = (
        running.member("GET", "/runtime-builds")["items"][0],
        running.member("GET", "/runtime-classes")["items"][0]["options"],
    )
    processor = model[1] if model else platform.machine()
    images = running.member("GET", "/images")["items"]
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "host": f"{len(os.sched_getaffinity(0))} cores of {processor}, Linux {platform.release()}",
        "runtime_build": f"runsc {build['version']}, {build['digest'][:19]}",
        "platform": options["platform"],
        "directfs": options["directfs"],
        "image": next(image["digest"] for image in images if image["name"] == "default"),
        "docker": docker.version if isinstance(docker, Docker) else "none",
    }
