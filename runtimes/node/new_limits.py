"""Whether a session's memory can go on under new limits."""

from dataclasses import replace

from runtimes.drivers import changes_needing
from runtimes.node.session import Session
from runtimes.protocol.records import Cause
from runtimes.protocol.specs import Limits


def why_restart(session: Session, limits: Limits) -> Cause:
    """Empty if it can, or if it has no memory."""
    if not (session.exists and (session.link or session.snapshot.valid)):
        return Cause()
    if session.root_is_in_memory:
        # The upgrade from version 1 volumes doubled this, and that is no reason to lose its memory.
        limits = replace(limits, disk_mb=session.spec.limits.disk_mb)
    if names := changes_needing("restart", session.spec, limits):
        return Cause("resized", f"Its memory was saved under other limits: {', '.join(names)}.")
    return Cause()
