"""Calls that say what the host has, and what is on it."""

import asyncio
import os
import shutil
import time
import uuid
from pathlib import Path

from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.node.calls.dispatch import Context, call, session_call
from runtimes.node.session import Session
from runtimes.protocol.records import LIVE_PHASES
from runtimes.protocol.wire import Fields


@call
async def host(context: Context) -> Fields:
    disk = shutil.disk_usage(context.node.folder)
    return {
        "cores": len(os.sched_getaffinity(0)),
        "memory_mb": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB,
        "disk_mb": disk.total // MIB,
        "disk_free_mb": context.node.disk.free_bytes() // MIB,
    }


@call
async def inventory(context: Context, *, stored: bool) -> Fields:
    """The sessions that may have a sandbox and, if asked, all that have a volume."""
    node = context.node
    live = [name for name, session in node.loaded.items() if session.record.phase in LIVE_PHASES]
    volumes = [name for runtime in node.runtimes.values() if stored for name in await runtime.sessions()]
    return {"live": live, "stored": volumes}


@call
async def stored_bytes(context: Context, *, sessions: list[str]) -> Fields:
    found = {}
    for name in sessions:
        loaded = context.node.loaded.get(name)
        activity = loaded.activity if loaded else None
        if activity and activity.sizes:
            found[name] = activity.sizes
            continue
        sizes = await asyncio.to_thread(_sizes_in, context.node.folder / uuid.UUID(name).hex)
        for runtime in context.node.runtimes.values():
            sizes["volume_bytes"] += await runtime.stored_bytes(uuid.UUID(name).hex)
        found[name] = sizes
        if activity and activity.stores_nothing:
            activity.sizes = sizes
    return found


@session_call
async def samples(context: Context, session: Session) -> Fields:
    """Its use of CPU and memory since it last woke, up to this moment."""
    if not (activity := session.activity):
        return {"samples": []}
    now = await activity.inspect()
    return {"samples": [*activity.samples, (time.time(), now.cpu_seconds, now.memory_bytes)]}


def _sizes_in(folder: Path) -> dict[str, int]:
    return {
        "volume_bytes": allocated_bytes(folder / "input"),
        "snapshot_bytes": allocated_bytes(folder / "snapshot"),
        "output_bytes": allocated_bytes(folder / "commands") + allocated_bytes(folder / "terminals"),
    }


@call
async def forget_ended(context: Context) -> Fields:
    await context.node.forget_ended()
    return {}
