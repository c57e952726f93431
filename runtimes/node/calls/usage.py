"""Calls that say what the host has, and what is on it."""

import asyncio
import math
import os
import shutil
import time
from pathlib import Path
from uuid import UUID

from runtimes.base import cpu_features
from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.drivers import container
from runtimes.node.calls.dispatch import Context, handles, handles_in_session
from runtimes.node.session import Session
from runtimes.protocol.node import (
    DiskState,
    ForgetEnded,
    GetDiskState,
    GetHost,
    GetSamples,
    GetSizes,
    Host,
    ListLiveSessions,
    ListStoredSessions,
    SetStorageQuotas,
    Sizes,
)
from runtimes.protocol.records import LIVE_PHASES


@handles(GetHost)
async def get_host(context: Context, request: GetHost) -> Host:
    cpus, memory_bytes = container.allowance()
    return Host(
        cores=math.ceil(min(cpus, len(os.sched_getaffinity(0)))),
        memory_mb=int(min(memory_bytes, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))) // MIB,
        disk_mb=shutil.disk_usage(context.node.folder).total // MIB,
        disk_free_mb=context.node.disk.free_bytes() // MIB,
        cpu_features=cpu_features.of_host(),
    )


@handles(GetDiskState)
async def get_disk_state(context: Context, request: GetDiskState) -> DiskState:
    return context.node.disk.state()


@handles(SetStorageQuotas)
async def set_storage_quotas(context: Context, request: SetStorageQuotas) -> None:
    for quota in request.quotas:
        context.node.disk.set_quota(quota)
        for key in quota.volume_bytes:
            if session := context.node.loaded.get(key.hex):
                session.storage_quota = quota


@handles(ListLiveSessions)
async def list_live_sessions(context: Context, request: ListLiveSessions) -> list[UUID]:
    return [UUID(name) for name, each in context.node.loaded.items() if each.record.phase in LIVE_PHASES]


@handles(ListStoredSessions)
async def list_stored_sessions(context: Context, request: ListStoredSessions) -> list[UUID]:
    return [UUID(name) for runtime in context.node.runtimes.values() for name in await runtime.sessions()]


@handles(GetSizes)
async def get_sizes(context: Context, request: GetSizes) -> dict[UUID, Sizes]:
    found = {}
    for key in request.sessions:
        loaded = context.node.loaded.get(key.hex)
        activity = loaded.activity if loaded else None
        if activity and activity.sizes:
            found[key] = activity.sizes
            continue
        sizes = found[key] = await asyncio.to_thread(_sizes_in, context.node.folder / key.hex)
        context.node.disk.note_input(key.hex, sizes.volume_bytes)
        for runtime in context.node.runtimes.values():
            sizes.volume_bytes += await runtime.stored_bytes(key.hex)
        if activity and activity.writes_nothing:
            activity.sizes = sizes
    return found


def _sizes_in(folder: Path) -> Sizes:
    return Sizes(
        volume_bytes=allocated_bytes(folder / "input"),
        snapshot_bytes=allocated_bytes(folder / "snapshot"),
        output_bytes=allocated_bytes(folder / "commands") + allocated_bytes(folder / "terminals"),
    )


@handles_in_session(GetSamples)
async def get_samples(
    context: Context, session: Session, request: GetSamples
) -> list[tuple[float, float, int]]:
    if not (activity := session.activity):
        return []
    now = await activity.inspect()
    return [*activity.samples, (time.time(), now.cpu_seconds, now.memory_bytes)]


@handles(ForgetEnded)
async def forget_ended(context: Context, request: ForgetEnded) -> None:
    await context.node.forget_ended()
