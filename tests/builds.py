"""The build of gVisor that the tests run on. STOCKADE_RUNSC names one, as it does for Stockade."""

import functools
from concurrent.futures import ThreadPoolExecutor

from runtimes.base.layout import Layout
from runtimes.drivers.gvisor.features import features_of
from runtimes.drivers.gvisor.selection import BuildSelector
from runtimes.images.builds import HELPERS, BuildStore
from tests.stack import shared_store


@functools.cache
def current():
    chooser = BuildSelector(Layout(shared_store(), shared_store()), print)
    # In a thread, since a browser's event loop may be running in this one.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(chooser.choose, fetch=False).result()


def has(feature):
    return feature in features_of(current().version)


def debians():
    """The first release ran on no other. scripts/test puts it in the store, with `python -m tests.builds`."""
    return next((each for each in BuildStore(shared_store()).offered() if "20240729" in each.version), None)


def later(folder):
    """The path of a runsc that works as the current one does, and that Stockade takes for another build."""
    (folder / "runsc").write_bytes(current().binary.read_bytes() + b"later")
    (folder / "runsc").chmod(0o755)
    (folder / HELPERS).symlink_to(current().binary.with_name(HELPERS))
    return folder / "runsc"


if __name__ == "__main__" and not debians():
    with BuildStore(shared_store()).locked(print):
        BuildSelector(Layout(shared_store(), shared_store()), print).unpack_package()
