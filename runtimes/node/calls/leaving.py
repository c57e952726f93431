"""Calls that pass between `stockade drain` and the worker."""

from runtimes.node.calls.dispatch import Context, handles
from runtimes.protocol.leaving import DrainProgress, Leave, ReportDrain


@handles(Leave)
async def leave(context: Context, request: Leave) -> DrainProgress | None:
    context.node.leaving = True
    return context.node.drain_progress


@handles(ReportDrain)
async def report_drain(context: Context, request: ReportDrain) -> None:
    # One that was meant for its last run would let the next `stockade drain` return too early.
    if context.node.leaving:
        context.node.drain_progress = request.progress
