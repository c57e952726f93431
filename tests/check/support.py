import json
import subprocess
import sys

from tests.stack import ROOT

EACH_ROUND = {
    *("other_tenant", "host_files", "host_sockets", "read_only", "listeners", "routes"),
    *("processes", "disk", "output", "output_tree", "memory"),
}
SHARING = {("sharing", probe) for probe in ("waits", "uploads", "storage", "cpu", "holds")}


def start_check(stack, folder, *arguments):
    (folder / "tmp").mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, "-m", "console.cli", "check", "--output", folder, *arguments],
        cwd=ROOT,
        env=stack.env | {"TMPDIR": str(folder / "tmp")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def check(stack, folder, *arguments):
    """Its exit status, its JSON report and its text."""
    process = start_check(stack, folder, *arguments)
    try:
        text, errors = process.communicate()
    finally:
        process.kill()
    assert text, errors
    assert (folder / "stockade-check.txt").read_text() == text
    return process.returncode, json.loads((folder / "stockade-check.json").read_text()), text


def skipping(*parts):
    return [f"--skip={part}" for part in parts]


def having(status, found):
    return {(each["round"], each["probe"]) for each in found["checks"] if each["status"] == status}


def in_rounds(*rounds):
    return {(name, probe) for name in rounds for probe in EACH_ROUND}
