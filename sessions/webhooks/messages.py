"""The body of a message, in each format."""

import html
import json
import re
import uuid
from typing import Any

from django.conf import settings

from sessions.core.actors import SYSTEM
from sessions.models import Delivery, Event, Webhook
from sessions.webhooks import kinds

# The details that a Slack line shows, and the word before each.
_IN_SLACK = {
    "session_name": "session",
    "name": "template",
    "credential": "credential",
    "owner": "owner",
    "username": "member",
    "role": "role",
    "artifacts": "files",
    "reason": "reason",
}


def delivery_for(webhook: Webhook, kind: str, event: Event) -> Delivery | None:
    """Unsaved. None if the event is not of this kind."""
    if (details := kinds.details_of(kind, event)) is None:
        return None
    data = {
        "event": event.pk,
        "tenant": webhook.tenant.slug,
        "actor": event.actor,
        "session": str(event.session_id) if event.session_id else None,
        "session_name": event.session_name or None,
        **details,
    }
    data["url"] = settings.PUBLIC_URL + kinds.named(kind).page.format_map(data)
    timestamp = event.at.isoformat().replace("+00:00", "Z")
    if webhook.format == Webhook.Format.SLACK:
        message = {"text": _slack_line(kind, data), "unfurl_links": False, "unfurl_media": False}
    else:
        message = {"type": kind, "timestamp": timestamp, "data": data}
    # After a restore an event may be read again and must get the same id, while a new one may reuse a number.
    key = uuid.uuid5(webhook.id, f"{event.pk} {timestamp} {kind}")
    return Delivery(id=key, webhook=webhook, kind=kind, event=event.pk, body=json.dumps(message))


def _slack_line(kind: str, data: dict[str, Any]) -> str:
    facts = [f"{word} {slack_literal(str(data[key]))}" for key, word in _IN_SLACK.items() if data.get(key)]
    if data["actor"] != SYSTEM.name:
        facts.append(f"by {slack_literal(data['actor'])}")
    what = f"{kinds.named(kind).title} in {slack_literal(data['tenant'])}"
    return f"{what}{': ' if facts else ''}{', '.join(facts)}. <{data['url']}|Open in Stockade>"


def slack_literal(text: str) -> str:
    """As code on one line, which can neither mention, link nor format."""
    text = "".join(each if each.isprintable() else " " for each in text).replace("`", "'")
    # Chat servers also find bare URLs, domains and @names. A zero-width space breaks each.
    return f"`{html.escape(re.sub('(?<=[@#.:])', chr(0x200B), text), quote=False)}`"
