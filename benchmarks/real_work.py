"""What an agent waits for: git, package managers, tests, searches and archives, all from local mirrors."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.environment import Environment, Rows
from benchmarks.installation import TENANT
from benchmarks.sampling import PeerUnavailable, Series, Target, interleave, row

Shell = Callable[[str], object]

IMAGE, FILES = "dev", 5000
# Each step's name, what undoes its last run, and its command. Later steps use what earlier ones made.
STEPS = (
    ("`git clone`", "rm -rf tree", "git clone -q file:///workspace/mirror/tree.git tree"),
    # The first one after a clone also refreshes the index.
    ("`git status`", "git -C tree status -s", "git -C tree status -s"),
    ("`rg`", "true", "rg -l scale42 tree"),
    (
        "`npm ci`",
        "rm -rf mirror/app/node_modules",
        "cd mirror/app && npm ci --offline --no-audit --no-update-notifier --cache=../npm",
    ),
    (
        "`pip install` into a new venv",
        "rm -rf venv",
        "python3 -m venv venv && venv/bin/pip install -q --no-index mirror/wheels/*.whl",
    ),
    ("pytest", "git -C tree clean -qfdx", "cd tree && ../venv/bin/python -m pytest -q tests"),
    ("Unpacking a tar", "rm -rf unpacked; mkdir unpacked", "tar -xf mirror/tree.tar -C unpacked"),
)
PEERS = {"runc": 2, "runsc": 0.8}


def _fill_mirror(env: Environment) -> bytes:
    """Fetched once, in a session, through the package sources of this machine."""
    api = env.api
    env.installation.operator("POST", f"/egress-rules?tenant={TENANT}", preset="packages", private=True)
    session = api.session(image=IMAGE)
    api("PUT", f"{session}/files?path=/tmp/mirror.py", Path(__file__).with_name("mirror.py").read_bytes())
    fill = f"mkdir mirror && (cd mirror && python3 /tmp/mirror.py {env.count(FILES)})"
    api.run(session, command=f"{fill} && tar -cf mirror.tar mirror")
    archive = api.fetch("GET", f"{session}/files?path=/workspace/mirror.tar")
    api("DELETE", session)
    return archive


def _steps(shell: Shell, label: str) -> list[Series]:
    shell("tar -xf mirror.tar")
    return [
        Series(label.format(name), partial(shell, command), partial(shell, f"{undo}; sync -f ."))
        for name, undo, command in STEPS
    ]


def _geometric_mean(name: str, steps: list[Series]) -> Series:
    """Of each round."""
    rounds = zip(*(step.samples for step in steps), strict=False)
    errors = [error for step in steps for error in step.errors]
    return Series(name, samples=list(map(statistics.geometric_mean, rounds)), errors=errors)


def work(env: Environment) -> Rows:
    api, archive = env.api, _fill_mirror(env)
    session = api.session(image=IMAGE)
    api("PUT", f"{session}/files?path=/workspace/mirror.tar", archive)
    own = _steps(lambda command: api.run(session, command=command), "{}")
    others: dict[str, list[Series]] = {}
    missing: dict[str, PeerUnavailable] = {}
    for runtime in PEERS:
        workspace = env.installation.layout.data / f"work-{runtime}"
        try:
            shell = env.docker.shell(env.cleanup, IMAGE, runtime, workspace)
        except PeerUnavailable as absent:
            missing[runtime] = absent
        else:
            (workspace / "mirror.tar").write_bytes(archive)
            others[runtime] = _steps(shell, f"Docker with {runtime}")
    env.installation.wait_for_spares()
    for same_step in zip(own, *others.values(), strict=True):
        interleave(env.count(3), *same_step)
    mean = _geometric_mean("An agent's work, geometric mean", own)
    return [
        *(row(step, others["runc"][number] if "runc" in others else None) for number, step in enumerate(own)),
        *(
            row(
                mean,
                missing.get(runtime) or _geometric_mean(f"Docker with {runtime}", others[runtime]),
                Target("ratio", limit),
            )
            for runtime, limit in PEERS.items()
        ),
    ]
