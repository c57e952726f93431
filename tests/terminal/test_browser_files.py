"""What the browser's files must have in common with the server and with their origin."""

import hashlib
import json
import re

from runtimes.terminal import queries
from runtimes.terminal.sequences import Blocked
from tests.terminal.support import HERE
from tests.terminal.write_widths import TABLE, width_table

STATIC = HERE.parents[1] / "static"


def test_vendored_files_match_their_manifest():
    folder = STATIC / "vendor/xterm"
    packages = json.loads((folder / "manifest.json").read_text())["packages"]
    listed = {name: file["sha256"] for package in packages for name, file in package["files"].items()}
    files = [path for path in folder.iterdir() if path.name != "manifest.json"]
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files} == listed


def test_the_browser_counts_cells_as_the_server_does():
    up_to_date = TABLE.read_text() == width_table()
    assert up_to_date, "Run `python -m tests.terminal.write_widths`."


def test_colour_queries_report_the_browsers_theme():
    drawn = re.findall(r'"#(\w{6})"', (STATIC / "js/terminal-core.js").read_text())
    assert drawn[:19] == [queries.FOREGROUND, queries.BACKGROUND, queries.CURSOR, *queries.PALETTE]


def test_every_blocked_kind_has_a_sentence():
    assert set(re.findall(r'\["(\w+)", "', (STATIC / "js/terminal.js").read_text())) == set(Blocked)
