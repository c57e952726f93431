"""What the node does before it serves."""

import os

from runtimes import drivers
from runtimes.base import packages
from runtimes.base.layout import Layout
from runtimes.base.tools import Progress, SetupError
from runtimes.drivers.contract import Runtime
from runtimes.host import checks
from runtimes.images import garbage, private_apt
from runtimes.images.agents import AgentStore
from runtimes.images.image_store import DEFAULT_NAME, ImageStore


def refuse_unfit_host() -> None:
    gaps = [f"{gap.detail} {gap.fix}".strip() for gap in checks.isolation() if gap.status == "fail"]
    if gaps:
        raise SetupError("\n  ".join(["This host cannot isolate sessions.", *gaps]))


def prepare(layout: Layout, progress: Progress) -> list[Runtime]:
    """Make the host ready and return its drivers. A ready host needs no network."""
    refuse_unfit_host()
    if drivers.need_root() and os.geteuid() != 0:
        raise SetupError(
            "The node needs root to mount volumes and create cgroups. "
            "Run it as root, or use `stockade up`, which asks sudo for the node alone."
        )
    images = ImageStore(layout.images)
    programs = packages.FOR_SESSIONS if drivers.need_root() else {}
    packages.install(packages.missing_packages(programs), progress)
    ensure_default_image(images, progress)
    return [drivers.host_of(name).prepare(layout, progress) for name in drivers.enabled()]


def ensure_default_image(images: ImageStore, progress: Progress) -> None:
    """A host that has an earlier release's image starts even if it cannot build this one's."""
    if images.current_default() or not images.named(DEFAULT_NAME):
        images.ensure_default(progress)
        return
    try:
        private_apt.require_mirror()
        images.ensure_default(progress)
    except (SetupError, OSError) as error:
        progress(f"{error}\nWarning: new sessions get the earlier default image. {checks.REBUILD_ADVICE}")


def register(layout: Layout, runtimes: list[Runtime]) -> None:
    """Tell the store that this installation uses it, and what its new sandboxes get."""
    builds = [build.digest for runtime in runtimes for build in runtime.builds()[:1]]
    garbage.register(layout, [*builds, AgentStore(layout.images).ensure_current()])
