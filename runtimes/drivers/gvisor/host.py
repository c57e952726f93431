"""Finding or fetching runsc."""

from datetime import date

from runtimes.contract import Runtime
from runtimes.drivers.gvisor.driver import GvisorRuntime
from runtimes.findings import Finding, is_closed, unseen
from runtimes.layout import Layout
from runtimes.storage import builds
from runtimes.storage.apt_sources import Distribution, host_sources
from runtimes.storage.tools import Progress, SetupError, find_tool

# gVisor has no maintenance branches: a fix reaches the next weekly release, and no earlier one.
OLD_AFTER_DAYS = 180


def prepare(layout: Layout, progress: Progress) -> Runtime:
    return GvisorRuntime(layout, builds.BuildStore(layout.images).ensure_current(progress))


def examine(layout: Layout) -> list[Finding]:
    try:
        binary = find_tool("runsc")
        if binary and builds.release_of(version := builds.version_of(binary)) >= builds.OLDEST_RELEASE:
            return [_by_age(version, f"at {binary}")]
        if is_closed(layout.images / "builds"):
            return [unseen("gVisor", layout)]
        if build := builds.BuildStore(layout.images).newest():
            return [_by_age(build.version, f"in {layout.images}")]
        distribution = Distribution.of_host()
        suite = builds.sources_with_runsc(host_sources(), distribution)[0].suite
    except SetupError as error:
        return [Finding("gVisor", "fail", str(error), builds.HOW_TO_INSTALL)]
    if distribution.codename in builds.RELEASES_WITHOUT_RUNSC:
        detail = f"There is no usable runsc on PATH, and {suite} has none that is new enough."
        return [Finding("gVisor", "fail", detail, builds.HOW_TO_INSTALL)]
    return [Finding("gVisor", "pending", f"The first start fetches runsc from {suite}.")]


def _by_age(version: str, where: str) -> Finding:
    days = (date.today() - date.fromisoformat(str(builds.release_of(version)))).days
    if days <= OLD_AFTER_DAYS:
        return Finding("gVisor", "ok", f"{version} {where}")
    detail = f"{version} {where} is {days // 30} months old, and lacks the security fixes made since."
    fix = (
        "Install gVisor's latest release as /usr/local/bin/runsc, following its installation guide, and "
        "restart. New sandboxes then use it; revoke the old build to move suspended sessions too."
    )
    return Finding("gVisor", "warn", detail, fix)
