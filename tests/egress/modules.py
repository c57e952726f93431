import io
import tarfile
from pathlib import Path


def copy_into(session, *paths):
    """Puts Python modules of the tests' own environment in the workspace."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in paths:
            tar.add(path, Path(path).name)
    assert session.request("PUT", "/files?path=/workspace/modules.tar", content=archive.getvalue()).is_success
    session.sh("tar -xf modules.tar")
