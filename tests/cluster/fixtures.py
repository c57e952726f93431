import os
from contextlib import contextmanager

import pytest

from tests.cluster.cluster import Cluster


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as running:
        yield running


@contextmanager
def beside(cluster):
    """In its network, with the driver's settings, which cleaning up after an installation needs too."""
    with cluster.network.entered(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{cluster.folder / 'bin'}:{os.environ['PATH']}")
        for name, value in cluster.settings().items():
            patch.setenv(f"STOCKADE_{name}", str(value))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield


@pytest.fixture
def beside_cluster(cluster):
    with beside(cluster):
        yield
