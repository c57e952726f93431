"""Ids and names that callers give, checked before they become part of a path."""

import re

from stockade import errors
from stockade.models import Artifact, Checkpoint, Delivery, Image, Rule, Template, Webhook

ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def checked_id(reference: Artifact | Checkpoint | Delivery | Rule | Webhook | str, thing: str) -> str:
    text = reference if isinstance(reference, str) else reference.id
    if not ID.fullmatch(text):
        raise errors.NotFound("not_found", f"{text[:100]!r} is not the id of {thing}.")
    return text


def template_path(template: Template | str) -> str:
    text = template if isinstance(template, str) else template.id
    if not re.fullmatch(r"\w[\w.-]*", text):
        raise errors.NotFound("not_found", f"{text[:100]!r} is not the name or id of a template.")
    return f"/templates/{text}"


def image_path(image: Image | str) -> str:
    text = image if isinstance(image, str) else image.id or image.name
    if not re.fullmatch(r"\w[\w.:-]*", text):
        raise errors.NotFound("not_found", f"{text[:100]!r} is not the name, id or digest of an image.")
    return f"/images/{text}"


def credential_path(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise errors.NotFound("not_found", f"{name[:100]!r} is not the name of a credential.")
    return f"/credentials/{name}"


def webhook_path(webhook: Webhook | str) -> str:
    return f"/webhooks/{checked_id(webhook, 'a webhook')}"


def choose(checkpoints: list[Checkpoint], reference: str) -> Checkpoint:
    found = [each for each in checkpoints if reference and reference in (each.id, each.name)]
    if not found and len(reference) >= 4:
        found = [each for each in checkpoints if each.id.startswith(reference)]
    if len(found) > 1:
        ids = ", ".join(each.id for each in found[:5])
        raise errors.Conflict(
            "ambiguous", f"{len(found)} checkpoints match {reference!r}. Give an id: {ids}."
        )
    if not found:
        raise errors.NotFound(
            "not_found", f"The session has no checkpoint with the name or id {reference!r}."
        )
    return found[0]
