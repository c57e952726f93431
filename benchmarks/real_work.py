"""What an agent waits for: git, package managers, tests, searches and archives, all from local mirrors."""

import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.environment import Environment, Rows
from benchmarks.installation import TENANT
from benchmarks.sampling import PeerUnavailable, Series, Target, interleave, row

Shell = Callable[[str], object]

IMAGE, FILES, ROUNDS = "dev", 5000, 3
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
        "`pip install` into a venv",
        "find venv/lib/*/site-packages -mindepth 1 -maxdepth 1 ! -name 'pip*' -exec rm -rf {} +",
        "venv/bin/pip install -q --no-index mirror/wheels/*.whl",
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
    def prepare(undo: str) -> None:
        shell(undo)
        # On the host, since gVisor's `sync` flushes its cached files one by one.
        os.sync()

    shell("tar -xf mirror.tar && python3 -m venv venv")
    return [
        Series(label.format(name), partial(shell, command), partial(prepare, undo))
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
        # A round takes most of a minute, so the first one counts too.
        interleave(env.count(ROUNDS) - 1, *same_step)
    report = partial(row, separate_first=False)
    mean = _geometric_mean("An agent's work, geometric mean", own)
    return [
        *(
            report(step, others["runc"][number] if "runc" in others else None)
            for number, step in enumerate(own)
        ),
        *(
            report(
                mean,
                missing.get(runtime) or _geometric_mean(f"Docker with {runtime}", others[runtime]),
                Target("ratio", limit),
            )
            for runtime, limit in PEERS.items()
        ),
    ]
