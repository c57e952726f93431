"""Filters and tags that every template has."""

import json
import secrets
from datetime import datetime, timedelta
from typing import Any

from django import template
from django.utils import timezone
from django.utils.html import format_html, strip_tags
from django.utils.safestring import SafeString

from console.pages import charts, event_words
from runtimes.terminal import safe_text
from sessions.lifecycle.queue import Place
from sessions.models import Event

register = template.Library()

_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
_LACKING = {
    "running": "running sessions",
    "cpus": "CPUs",
    "memory_mb": "memory",
    "disk": "disk",
    "kept_room": "batch capacity",
}


@register.filter
def label(value: Any) -> str:
    """Text from a user or a sandbox on one line, unable to hide or reorder what is around it."""
    return safe_text.label(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )


@register.filter
def words(code: str) -> str:
    return code.replace("_", " ").replace(".", " ").capitalize()


def _count(number: int, unit: str) -> str:
    return f"{number} {unit}{'' if number == 1 else 's'}"


@register.filter
def duration(seconds: int) -> str:
    """In the largest unit that says it exactly."""
    unit, size = next((unit, size) for unit, size in _UNITS if seconds % size == 0)
    return _count(seconds // size, unit)


@register.filter
def milliseconds(count: int) -> str:
    return f"{count} ms" if count < 1000 else f"{count / 1000:.1f} s"


@register.filter
def moment(when: datetime) -> SafeString:
    """How long ago or ahead, with the exact time on hover."""
    ahead = (when - timezone.now()).total_seconds()
    if abs(ahead) < 60:
        text = "in under a minute" if ahead > 0 else "just now"
    else:
        unit, size = next((unit, size) for unit, size in _UNITS if abs(ahead) >= size)
        amount = _count(round(abs(ahead) / size), unit)
        text = f"in {amount}" if ahead > 0 else f"{amount} ago"
    exact = f"{when:%Y-%m-%d %H:%M:%S} UTC"
    return format_html('<time datetime="{}" title="{}">{}</time>', when.isoformat(), exact, text)


@register.simple_tag
def once_field() -> SafeString:
    """Makes a form safe to send twice, by a double click or a reload. See `base.once`."""
    return format_html('<input type="hidden" name="once" value="{}">', secrets.token_hex(12))


@register.filter
def event_title(event: Event) -> str:
    return event_words.TITLES.get(event.kind) or words(event.kind)


@register.filter
def details(event: Event) -> list[tuple[str, Any]]:
    return event_words.details_of(event)


@register.filter
def megabytes(count: int) -> str:
    return f"{count // 1024} GB" if count % 1024 == 0 else f"{count} MB"


register.filter("size", charts.size)
register.filter("plain", charts.plain)


@register.filter
def awaited(place: Place) -> str:
    """What a queued session waits for, short enough for a column."""
    if place.waiting_for == "turn":
        return "Sessions ahead of it"
    if place.waiting_for == "machine":
        return "A machine in the cluster"
    whose = "Quota" if place.reason == "tenant_quota" else "Host"
    return f"{whose}: {_LACKING.get(place.waiting_for, place.waiting_for)}"


@register.filter
def pairs(mapping: dict[str, Any]) -> list[tuple[str, Any]]:
    """In a template, `mapping.items` would find a user's key called "items" first."""
    return list(mapping.items())


@register.filter
def countdown(when: datetime) -> str:
    """For an estimate, whose exact time would differ on every poll."""
    return strip_tags(moment(max(when, timezone.now() + timedelta(seconds=30)))).capitalize()
