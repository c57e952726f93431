"""Sessions' files for a backup. They are in the engine, where a copy of the data folder would miss them."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.drivers.docker import session_resources
from runtimes.drivers.docker.address import Address
from runtimes.drivers.docker.engine import Engine
from runtimes.drivers.docker.image_cache import ImageCache
from runtimes.drivers.docker.volumes import Volumes


@contextmanager
def saved_files(layout: Layout, session: str, scratch: Path) -> Iterator[Path | None]:
    """A tar of the session's volumes, for its folder in the backup. The session must be frozen or stopped."""
    installation = session_resources.installation_of(layout)
    resources = session_resources.SessionResources(layout, installation, session)
    try:
        if not resources.state().has_files:
            yield resources.saved_files if resources.saved_files.exists() else None
            return
        engine, target = Engine(Address.from_environment()), scratch / resources.saved_files.name
        with engine.translating_errors():
            Volumes(engine, ImageCache(engine, layout.images, installation), resources).save(target)
    except RuntimeFailure as failure:
        raise SetupError(
            f"No backup was made, since the files of session {uuid.UUID(session)} cannot be read. {failure} "
            "STOCKADE_DOCKER_HOST must be set as it is for `stockade up`."
        ) from failure
    yield target
    target.unlink()
