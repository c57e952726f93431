"""Webhooks, for managers. No route returns a URL, and only the first reply has the secret."""

import json
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from sessions.core.access import tenant_for
from sessions.models import Delivery, Webhook
from sessions.webhooks import managing
from sessions.webhooks.kinds import KINDS

router = Router(tags=["Webhooks"])

DeliveryState = Literal["pending", "delivered", "failed"]


class NewWebhook(Body):
    url: str = Field(description="An https URL. Only its host is shown again.")
    kinds: list[str] = Field(description=f"One or more of {', '.join(f'`{kind}`' for kind in KINDS)}.")
    format: Literal["standard", "slack"] = "standard"
    name: str = ""
    private: bool = Field(False, description="Operator only. Allows a private address, and http to it.")


class WebhookOut(Schema):
    id: UUID
    name: str
    tenant: str = Field(validation_alias="tenant.slug")
    owner: str = Field(validation_alias="owner.name")
    host: str
    kinds: list[str]
    format: str
    private: bool
    paused: Literal["owner_left", "gone"] | None = Field(
        description="Why nothing is sent until it is resumed."
    )
    error: str | None = Field(description="Why its latest attempt failed.")
    created_at: datetime

    @staticmethod
    def resolve_paused(webhook: Webhook) -> str | None:
        return managing.why_paused(webhook)

    @staticmethod
    def resolve_error(webhook: Webhook) -> str | None:
        return webhook.error or None


class CreatedWebhook(WebhookOut):
    secret: str | None = Field(
        description="Verifies its signatures. Null in the reply to a repeated request."
    )


class DeliveryOut(Schema):
    id: UUID = Field(description="Sent as `webhook-id`.")
    kind: str
    event: int = Field(description="The id of the audit event.")
    body: dict[str, Any]
    state: DeliveryState
    attempts: int
    status: int | None = Field(description="The receiver's answer to the latest attempt.")
    error: str | None
    created_at: datetime
    last_attempt_at: datetime | None
    next_attempt_at: datetime | None

    @staticmethod
    def resolve_body(delivery: Delivery) -> Any:
        return json.loads(delivery.body)

    @staticmethod
    def resolve_error(delivery: Delivery) -> str | None:
        return delivery.error or None


@router.post("/webhooks", response={201: CreatedWebhook}, openapi_extra=IDEMPOTENT)
def create_webhook(request: Request, body: NewWebhook, tenant: str | None = None) -> Status[Webhook]:
    """Manager only. It gets the events that happen from now on."""
    key = once(request, body.model_copy(update={"url": managing.fingerprint(body.url)}))
    webhook, secret = managing.create_webhook(
        tenant_for(request.auth, tenant), actor=request.auth, once=key, **body.model_dump()
    )
    vars(webhook)["secret"] = secret
    return Status(201, webhook)


@router.get("/webhooks", response=Page[WebhookOut])
def list_webhooks(request: Request, paging: Query[Paging], tenant: str | None = None) -> dict[str, Any]:
    return page_of(managing.webhooks_of(request.auth, tenant_for(request.auth, tenant)), paging)


@router.get("/webhooks/{webhook_id}", response=WebhookOut)
def get_webhook(request: Request, webhook_id: str) -> Webhook:
    return managing.webhook_for(request.auth, webhook_id)


@router.delete("/webhooks/{webhook_id}", response={204: None})
def delete_webhook(request: Request, webhook_id: str) -> Status[None]:
    """Its log goes too, and what is pending is not sent."""
    managing.delete_webhook(managing.webhook_for(request.auth, webhook_id), actor=request.auth)
    return Status(204, None)


@router.post("/webhooks/{webhook_id}/resume", response=WebhookOut)
def resume_webhook(request: Request, webhook_id: str) -> Webhook:
    """The caller becomes its owner, and what has waited is sent."""
    return managing.resume_webhook(managing.webhook_for(request.auth, webhook_id), actor=request.auth)


@router.post("/webhooks/{webhook_id}/test", response={202: DeliveryOut})
def test_webhook(request: Request, webhook_id: str) -> Status[Delivery]:
    """Queues a message of the kind `webhook_tested`."""
    return Status(202, managing.send_test(managing.webhook_for(request.auth, webhook_id), actor=request.auth))


@router.get("/webhooks/{webhook_id}/deliveries", response=Page[DeliveryOut])
def list_deliveries(
    request: Request, webhook_id: str, paging: Query[Paging], state: DeliveryState | None = None
) -> dict[str, Any]:
    """Newest first."""
    deliveries = managing.webhook_for(request.auth, webhook_id).deliveries.all()
    return page_of(deliveries.filter(state=state) if state else deliveries, paging, order="-event")


@router.post("/webhooks/{webhook_id}/deliveries/{delivery_id}/redeliver", response={202: DeliveryOut})
def redeliver(request: Request, webhook_id: str, delivery_id: str) -> Status[Delivery]:
    """Sends it again now, with the same `webhook-id` and body."""
    delivery = managing.delivery_for(managing.webhook_for(request.auth, webhook_id), delivery_id)
    return Status(202, managing.redeliver(delivery, actor=request.auth))
