"""Calls by which a node asks to be drained. It calls nobody, so the worker finds out by asking."""

from msgspec import Struct

from runtimes.protocol.messages import Request


class DrainProgress(Struct):
    may_stop: bool
    # For people: what is left and why, or why it may stop.
    lines: list[str]


class Leave(Request[DrainProgress | None]):
    """Mark the node as leaving until it next starts. Answers the worker's latest report, if any."""


class ReportDrain(Request[None]):
    progress: DrainProgress
