"""How the memory of a publication grows with its number of files."""

import time

from benchmarks import usage
from benchmarks.environment import Environment, Rows
from benchmarks.sampling import Target, measurement, row

FEW, MANY = 10_000, 100_000
_WRITE = """
import os, sys
for number in range(int(sys.argv[1])):
    os.makedirs(folder := f"/output/{number // 1000}", exist_ok=True)
    with open(f"{folder}/{number}.txt", "w") as file:
        file.write(f"Line {number} of an ordinary report.\\n" * 30)
"""


def publishing(env: Environment) -> Rows:
    """Both are counted from before the first, since a process keeps memory that it has once used."""
    api, counts = env.api, (env.count(FEW), env.count(MANY))
    sessions = [api.session() for _ in counts]
    for session, count in zip(sessions, counts, strict=True):
        api.run(session, argv=["python3", "-c", _WRITE, str(count)])
    pids = {name: env.installation.pid(name) for name in ("web", "worker")}
    before = {name: usage.reset_peak_mib(pid) for name, pid in pids.items()}
    grown: dict[str, list[float]] = {name: [] for name in pids}
    seconds = []
    for session in sessions:
        began = time.perf_counter()
        published = api("POST", f"{session}/publications", wait_seconds=300)
        seconds.append(time.perf_counter() - began)
        if published["state"] != "done":
            raise RuntimeError(f"The publication is {published['state']}.")
        for name, pid in pids.items():
            grown[name].append(usage.peak_mib(pid) - before[name])

    def compared(name: str, values: list[float], unit: str, target: Target | None = None) -> Rows:
        few, many = measurement(f"{counts[0]:,} files", values[0]), f"{name} {counts[1]:,} files"
        return [row(measurement(many, values[1]), few, target, unit=unit, separate_first=False)]

    return [
        *compared("Web's added memory, publishing", grown["web"], "MiB", Target("ratio", 1.5)),
        *compared("The worker's added memory, publishing", grown["worker"], "MiB"),
        *compared("Publishing", seconds, "s"),
    ]
