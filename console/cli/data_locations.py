"""Whether the database and the blobs are in the data folder or in a service.

A start with the wrong settings would find nothing, begin afresh, and take every sandbox for an orphan.
"""

import os
from contextlib import suppress

from runtimes.base.durable import read_json, write_json
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError

VARIABLES = {"database": "STOCKADE_DATABASE_URL", "storage": "STOCKADE_STORAGE_URL"}


def as_set() -> list[str]:
    return [part for part, variable in VARIABLES.items() if os.environ.get(variable, "").strip()]


def as_noted(layout: Layout) -> list[str]:
    with suppress(FileNotFoundError):
        return list(read_json(layout.services_note))
    return []


def to_move(layout: Layout) -> list[str]:
    local = {"database": layout.database, "storage": layout.blobs / "v1"}
    return [part for part in as_set() if local[part].exists()]


def require_none_unset(layout: Layout) -> None:
    for part in set(as_noted(layout)) - set(as_set()):
        raise SetupError(
            f"The installation in {layout.data} keeps its {part} elsewhere. Set {VARIABLES[part]}."
        )


def require_as_set(layout: Layout) -> None:
    require_none_unset(layout)
    for part in to_move(layout):
        raise SetupError(
            f"{VARIABLES[part]} is set, but the installation in {layout.data} still has its own {part}. "
            "Stop Stockade, and run `stockade move` with the same settings."
        )


def note(layout: Layout) -> None:
    if as_set() != as_noted(layout):
        write_json(layout.services_note, as_set())
