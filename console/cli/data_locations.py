"""Whether the database and the blobs are in the data folder or in a service.

A start with the wrong settings would find nothing, start empty, and take every sandbox for an orphan.
"""

import os
from contextlib import suppress

from runtimes.base.durable import read_json, write_json
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError

VARIABLES = {"database": "STOCKADE_DATABASE_URL", "storage": "STOCKADE_STORAGE_URL"}


def configured() -> list[str]:
    return [part for part, variable in VARIABLES.items() if os.environ.get(variable, "").strip()]


def recorded(layout: Layout) -> list[str]:
    with suppress(FileNotFoundError):
        return list(read_json(layout.services_note))
    return []


def to_move(layout: Layout) -> list[str]:
    local = {"database": layout.database, "storage": layout.blobs / "v1"}
    return [part for part in configured() if local[part].exists()]


def require_none_unset(layout: Layout) -> None:
    for part in set(recorded(layout)) - set(configured()):
        raise SetupError(
            f"The installation in {layout.data} keeps its {part} elsewhere. Set {VARIABLES[part]}."
        )


def require_consistent(layout: Layout) -> None:
    require_none_unset(layout)
    for part in to_move(layout):
        raise SetupError(
            f"{VARIABLES[part]} is set, but the installation in {layout.data} still has its own {part}. "
            "Stop Stockade, and run `stockade move` with the same settings."
        )


def record(layout: Layout) -> None:
    if configured() != recorded(layout):
        write_json(layout.services_note, configured())
