"""`stockade doctor`."""

import os
from argparse import Namespace

from runtimes.base.layout import Layout
from runtimes.host import Finding, examine
from runtimes.host.snapshots import examine_snapshots


def run(arguments: Namespace) -> int:
    layout = Layout.from_environment()
    findings = [*examine(layout), _data_folder(layout), *examine_snapshots(layout)]
    width = max(len(finding.subject) for finding in findings)
    for finding in findings:
        print(f"{finding.status:8} {finding.subject:{width}}  {finding.detail}")
        if finding.fix:
            print(f"{'':8} {'':{width}}  Fix: {finding.fix}")
    if any(finding.status == "fail" for finding in findings):
        print("\nSessions cannot run on this host until each failure above is fixed.")
        return 1
    if any(finding.status == "pending" or finding.detail.startswith("Not checked") for finding in findings):
        print(
            "\nNo fault was found, but not everything could be tried. Run this as root after the first start."
        )
    else:
        print("\nThis host can run sessions.")
    return 0


def _data_folder(layout: Layout) -> Finding:
    existing = next(folder for folder in (layout.data, *layout.data.parents) if os.path.exists(folder))
    if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK):
        return Finding("data folder", "ok", str(layout.data))
    detail = f"{existing} is not a folder that you can write to."
    return Finding("data folder", "fail", detail, "Set STOCKADE_DATA to a folder of your own.")
