"""Filters and tags that every template has."""

import json
import re
import secrets
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import unquote

from django import template
from django.utils import timezone
from django.utils.html import escape, format_html, format_html_join, strip_tags
from django.utils.safestring import SafeString, mark_safe

from console.pages import charts, event_labels, session_search
from runtimes.base import file_names
from runtimes.protocol.files import Entry
from runtimes.terminal import safe_text
from sessions.formats.inspection.media import OFFICE_NAMES
from sessions.lifecycle.queue import Place
from sessions.models import Event, Job, Session

register = template.Library()

_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
SESSION_STATES = dict(Session.State.choices) | {"stopping": "Deleting", "ended": "Deleted"}
_RESOURCE_LABELS = {
    "running": "running sessions",
    "cpus": "CPUs",
    "memory_mb": "memory",
    "gpus": "GPUs",
    "disk": "disk",
    "kept_room": "batch capacity",
    "host_memory_mb": "memory",
    "unsaved": "sessions without snapshots",
}


@register.filter
def label(value: Any) -> str:
    """Untrusted text on one line, escaped so that it cannot hide or reorder its surroundings."""
    return safe_text.label(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )


@register.filter
def with_code(text: str) -> SafeString:
    """A message that is also printed in terminals, with what it has in backticks as code."""
    return mark_safe(re.sub("`([^`]+)`", r"<code>\1</code>", escape(label(text))))


@register.filter
def file_type(media_type: str) -> str:
    """The media types of Office files are too long to read, and all begin alike."""
    return OFFICE_NAMES.get(media_type) or label(media_type)


@register.filter
def marked(text: str | list[dict[str, str]]) -> str:
    """A text of a document's preview."""
    if isinstance(text, str):
        return text
    spans = (
        format_html('<span class="marked" data-mark="{mark}">{text}</span>', **span)
        if "mark" in span
        else span["text"]
        for span in text
    )
    return format_html_join("", "{}", ([span] for span in spans))


@register.filter
def humanize(code: str) -> str:
    return code.replace("_", " ").replace(".", " ").capitalize()


def _count(number: int, unit: str) -> str:
    return f"{number} {unit}{'' if number == 1 else 's'}"


@register.filter
def duration(seconds: int) -> str:
    """Format with the largest unit that divides it exactly."""
    unit, size = next((unit, size) for unit, size in _UNITS if seconds % size == 0)
    return _count(seconds // size, unit)


@register.filter
def milliseconds(count: int) -> str:
    return f"{count} ms" if count < 1000 else f"{count / 1000:.1f} s"


@register.filter
def relative_time(when: datetime) -> SafeString:
    """How long ago or ahead, with the exact time on hover."""
    seconds_from_now = (when - timezone.now()).total_seconds()
    if abs(seconds_from_now) < 60:
        text = "in under a minute" if seconds_from_now > 0 else "just now"
    else:
        unit, size = next((unit, size) for unit, size in _UNITS if abs(seconds_from_now) >= size)
        amount = _count(round(abs(seconds_from_now) / size), unit)
        text = f"in {amount}" if seconds_from_now > 0 else f"{amount} ago"
    exact = f"{when:%Y-%m-%d %H:%M:%S} UTC"
    return format_html('<time datetime="{}" title="{}">{}</time>', when.isoformat(), exact, text)


@register.simple_tag
def once_field() -> SafeString:
    """Makes a form safe to send twice, by a double click or a reload. See `base.once`."""
    return format_html('<input type="hidden" name="once" value="{}">', secrets.token_hex(12))


@register.filter
def event_title(event: Event) -> str:
    return event_labels.TITLES.get(event.kind) or humanize(event.kind)


@register.filter
def details(event: Event) -> list[tuple[str, Any]]:
    return event_labels.details_of(event)


@register.filter
def megabytes(count: int) -> str:
    return f"{count // 1024} GB" if count % 1024 == 0 else f"{count} MB"


register.filter("size", charts.size)
register.filter("plain", charts.plain)
register.filter("readable_path", file_names.readable)
register.filter("encoded_path", file_names.encoded)
register.filter("label_query", session_search.label_query)


@register.filter
def has_invalid_name(entry: Entry) -> bool:
    return unquote(entry.encoded_path.rpartition("/")[2]) != entry.name


@register.filter
def state_name(session: Session) -> str:
    if session.stranded and not session.is_deleted:
        return "Node lost"
    if session.state == Session.State.RUNNING and not session.is_executing:
        return "Frozen"
    return str(SESSION_STATES[session.state])


@register.filter
def job_state(job: Job) -> str:
    return "paused" if job.state == Job.State.RUNNING and _is_paused(job.session) else job.state


@register.filter
def command_state(state: str, session: Session) -> str:
    """A command's stored state does not say that its session is asleep, or that its job was cancelled."""
    if session.reason == "job_cancelled" and state in ("running", "lost"):
        return "cancelled"
    return "paused" if state == "running" and _is_paused(session) else state


def _is_paused(session: Session) -> bool:
    return session.has_yielded or session.stranded or session.state in Session.ASLEEP


@register.filter
def waiting_for_label(place: Place) -> str:
    """What a queued session waits for, short enough for a column."""
    if place.waiting_for == "turn":
        return "Sessions ahead of it"
    if place.waiting_for == "machine":
        return "A machine in the cluster"
    if place.waiting_for == "image":
        return "Its image to be built"
    scope = "Quota" if place.reason == "tenant_quota" else "Host"
    return f"{scope}: {_RESOURCE_LABELS.get(place.waiting_for, place.waiting_for)}"


@register.filter
def pairs(mapping: dict[str, Any]) -> list[tuple[str, Any]]:
    """In a template, `mapping.items` would find a user's key called "items" first."""
    return list(mapping.items())


@register.filter
def countdown(when: datetime) -> str:
    """A relative time with no tooltip, for an estimate that changes on every poll."""
    return strip_tags(relative_time(max(when, timezone.now() + timedelta(seconds=30)))).capitalize()
