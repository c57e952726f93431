"""One result of `stockade doctor`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runtimes.base.layout import Layout


@dataclass(frozen=True)
class Finding:
    """`pending` means that the first start will fix it. With a `fail`, no session can run."""

    subject: str
    status: Literal["ok", "pending", "warn", "fail"]
    detail: str
    fix: str = ""


def is_unreadable(folder: Path) -> bool:
    try:
        os.listdir(folder)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def not_checked(subject: str, layout: Layout) -> Finding:
    detail = f"Not checked: only root may look inside {layout.images}."
    return Finding(subject, "warn", detail, "Run this as root, with STOCKADE_IMAGES set to that folder.")
