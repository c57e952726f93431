"""Sandboxes that are made before anyone asks: a spare for a new session, or an empty one for a restore.
A sandbox that waits for a machine is kept in the same way.

None has run anything of a tenant's. The session's record says nothing of them, so whatever is not the
launch that they were made for drops them first, and a new node stops those that it finds marked.
"""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from runtimes.base.durable import write_json
from runtimes.base.errors import RuntimeFailure
from runtimes.drivers import DRIVERS, fixed_at_boot
from runtimes.drivers.link import Link
from runtimes.drivers.streams import Transfer
from runtimes.node.session import Prewarmed, Session
from runtimes.protocol.specs import Origin, Spec
from runtimes.storage.snapshots import Damaged

MARKER = "ahead.json"
# The first start of a program is the slowest, and nearly every session begins with this one.
_WARM_UP = {"type": "command", "argv": ["bash", "-c", "env true; true"], "user": "user", "stdin": False}
# Against a session's 1, so that a spare boots on CPU time that no session wants.
BOOT_CPU_WEIGHT = 0.05


def input_draft(session: Session) -> Path:
    """Its /input until that is whole. A spare's mount follows the folder when it is renamed."""
    return session.input_folder.with_suffix(".new")


async def _register(session: Session, spec: Spec, inputs: Path) -> Prewarmed:
    prewarmed = Prewarmed(spec, session.runtime_named(spec.driver))
    inputs.mkdir(parents=True, exist_ok=True)
    await asyncio.to_thread(write_json, session.folder / MARKER, {"format": 1})
    session.prewarmed = prewarmed
    return prewarmed


async def boot_spare(session: Session, spec: Spec) -> None:
    """The caller holds the lock, as for all of these."""
    prewarmed = await _register(session, spec, inputs := input_draft(session))
    runtime, seconds = prewarmed.runtime, session.settings.agent_seconds
    origin = await runtime.create(session.id, spec, inputs=inputs)
    await runtime.set_cpu_weight(session.id, BOOT_CPU_WEIGHT)
    await runtime.start(session.id)
    pipe = await runtime.connect(session.id)
    link = Link(
        pipe, claim=lambda _: None, accept=lambda: None, on_notice=lambda _: None, on_broken=lambda _: None
    )
    try:
        await session.handshake(link, spec, [])
        link.open(warming := Transfer(), _WARM_UP)
        if (
            not await warming.changes.until(lambda: not warming.attached, seconds)
            or await link.ping(seconds) is None
        ):
            raise RuntimeFailure("The spare's agent did not answer.")
    finally:
        link.close()
    await runtime.set_cpu_weight(session.id, 1)
    # Where an idle sandbox costs nothing, a thaw would only delay the session that takes it.
    if DRIVERS[spec.driver].can_freeze and (await runtime.inspect(session.id)).freezes_when_idle:
        await runtime.freeze(session.id)
    prewarmed.origin, prewarmed.booted = origin, True


async def create_for_restore(session: Session) -> None:
    """A failure is left for the wake to meet again, and to report."""
    try:
        prewarmed = await _register(session, session.spec, session.input_folder)
        origin = session.snapshot.origin()
        await prewarmed.runtime.create(session.id, session.spec, origin, inputs=session.input_folder)
        await asyncio.to_thread(session.snapshot.verify)
        prewarmed.origin = origin
    except (RuntimeFailure, Damaged, OSError):
        await drop(session)


async def keep_unplaced(session: Session, spec: Spec, origin: Origin) -> None:
    """It stays with its scheduler, where it keeps its place and an autoscaler can see it."""
    prewarmed = await _register(session, spec, session.input_folder)
    prewarmed.origin, prewarmed.booted = origin, True


async def take(session: Session, spec: Spec, *, booted: bool) -> Origin | None:
    """The origin of a sandbox that is fit for this launch. The record must already say that one may exist."""
    prewarmed = session.prewarmed
    fit = prewarmed and prewarmed.origin and prewarmed.booted == booted
    fit = fit and prewarmed and fixed_at_boot(prewarmed.spec) == fixed_at_boot(spec)
    if not (prewarmed and fit and (await prewarmed.runtime.inspect(session.id)).alive):
        await drop(session)
        return None
    if prewarmed.spec.limits.cpus != spec.limits.cpus:
        await prewarmed.runtime.resize(session.id, spec)
    if booted and input_draft(session).exists():
        # The session has no inputs.
        input_draft(session).rename(session.input_folder)
    forget(session)
    return prewarmed.origin


def forget(session: Session) -> None:
    session.prewarmed = None
    (session.folder / MARKER).unlink(missing_ok=True)


async def drop(session: Session) -> None:
    if session.prewarmed:
        await session.prewarmed.runtime.stop(session.id)
        forget(session)


async def erase_spare(session: Session) -> None:
    """Unless it has become a session."""
    if not session.record.operation:
        for runtime in session.possible_runtimes:
            await runtime.destroy(session.id)
        session.prewarmed = None
        await asyncio.to_thread(shutil.rmtree, session.folder, ignore_errors=True)


async def discard(session: Session) -> None:
    with suppress(RuntimeFailure):
        await (drop(session) if session.record.operation else erase_spare(session))
