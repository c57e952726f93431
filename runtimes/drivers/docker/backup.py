"""Sessions' files for a backup. They are in the engine, where a copy of the data folder would miss them."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import CHECKPOINTS, Layout
from runtimes.base.tools import SetupError
from runtimes.drivers.docker.address import Address
from runtimes.drivers.docker.engine import Engine
from runtimes.drivers.docker.image_cache import ImageCache
from runtimes.drivers.docker.session_resources import SessionResources, installation_of
from runtimes.drivers.docker.volumes import Volumes


@contextmanager
def saved_files(layout: Layout, folder: Path, scratch: Path) -> Iterator[Path | None]:
    """A tar of a checkpoint's volumes, or a frozen or stopped session's, for its folder in the backup."""
    kind = "checkpoint" if folder.parent.name == CHECKPOINTS else "session"
    installation = installation_of(layout)
    resources = SessionResources(layout, installation, folder.name, checkpoint=kind == "checkpoint")
    try:
        if not resources.state().has_files:
            yield resources.saved_files if resources.saved_files.exists() else None
            return
        engine, target = Engine(Address.from_environment()), scratch / resources.saved_files.name
        with engine.translating_errors():
            Volumes(engine, ImageCache(engine, layout.images, installation), resources).save(target)
    except RuntimeFailure as failure:
        raise SetupError(
            f"No backup was made, since the files of {kind} {uuid.UUID(folder.name)} cannot be read. "
            f"{failure} STOCKADE_DOCKER_HOST must be set as it is for `stockade up`."
        ) from failure
    yield target
    target.unlink()
