"""Set-up, upgrades and `stockade doctor` checks for the gVisor driver."""

import os

from runtimes.base.durable import write_json
from runtimes.base.findings import Finding, is_unreadable, not_checked
from runtimes.base.layout import Layout
from runtimes.base.tools import Progress, SetupError, find_tool
from runtimes.drivers.contract import Runtime
from runtimes.drivers.gvisor import download, selection
from runtimes.drivers.gvisor.driver import UPGRADE_FILE, GvisorRuntime
from runtimes.drivers.gvisor.features import UPGRADE_ADVICE, warning_for
from runtimes.images.builds import Build, BuildStore, release_of
from runtimes.images.image_store import DEFAULT_NAME, ImageStore


def prepare(layout: Layout, progress: Progress) -> Runtime:
    # A node that comes back to running sandboxes must not keep them waiting for a download.
    restarting = any(layout.node.glob("gvisor/*/run"))
    build = selection.BuildSelector(layout, progress).choose(fetch=not restarting)
    if warning := warning_for(build):
        progress(f"Warning: {warning} {UPGRADE_ADVICE}")
    return GvisorRuntime(layout, build)


def upgrade(layout: Layout, progress: Progress) -> Build:
    """Fetch and try the latest release. A running node gives it to its next sandbox."""
    if binary := selection.named_binary():
        raise SetupError(f"{selection.RUNSC_SETTING} names {binary}. Unset it, or put a later release there.")
    if binary := find_tool("runsc"):
        raise SetupError(f"{binary} is on PATH, and so comes first. Remove it, or put a later release there.")
    if ImageStore(layout.images).named(DEFAULT_NAME) is None:
        raise SetupError(f"There is no store in {layout.images} yet. The first start fetches gVisor.")
    latest = selection.BuildSelector(layout, progress).latest_release()
    build = max([latest, *BuildStore(layout.images).offered()], key=lambda each: release_of(each.version))
    if build != latest:
        raise SetupError(f"The mirror has {latest.version}, and the store already has {build.version}.")
    if layout.node.exists():
        write_json(layout.node / UPGRADE_FILE, build.digest)
    return build


def examine(layout: Layout) -> list[Finding]:
    try:
        return _examine(layout)
    except SetupError as error:
        return [Finding("gVisor", "fail", str(error))]


def _examine(layout: Layout) -> list[Finding]:
    if is_unreadable(layout.images / "builds"):
        return [not_checked("gVisor", layout)]
    binary, url = selection.named_binary() or find_tool("runsc"), download.archive_url()
    if not (binary or BuildStore(layout.images).newest()):
        source = "gVisor's latest release, or else " if url else ""
        return [Finding("gVisor", "pending", f"The first start fetches {source}the distribution's package.")]
    if os.geteuid() != 0 or ImageStore(layout.images).named(DEFAULT_NAME) is None:
        return [Finding("gVisor", "pending", f"The first start tries {binary or 'it'} on a real sandbox.")]
    lines: list[str] = []
    build = selection.BuildSelector(layout, lines.append, again=True).choose(fetch=False)
    findings = [Finding("gVisor", "warn", line) for line in lines if line.startswith("Passing over")]
    findings.append(Finding("gVisor", "ok", f"{build.version} started, snapshotted and restored a sandbox"))
    if warning := warning_for(build):
        findings.append(Finding("gVisor", "warn", warning, UPGRADE_ADVICE))
    return findings
