"""A tenant's webhooks and their logs, for its managers."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import path

from console.pages.base import (
    NO_AUTOCORRECT,
    Form,
    UserRequest,
    page,
    paginate,
    post_data,
    refusals_as_messages,
    render_page,
)
from sessions.core import access, validation
from sessions.core.idempotency import Once
from sessions.models import Webhook
from sessions.webhooks import kinds, managing

SUGGESTED = ["review_requested", "job_failed", "memory_lost", "renewal_stopped"]


class WebhookForm(Form):
    url = forms.CharField(
        label="URL",
        widget=forms.TextInput({"placeholder": "https://hooks.example.com/stockade", **NO_AUTOCORRECT}),
        help_text="It is stored encrypted. Only its host is shown again.",
    )
    name = forms.CharField(required=False, max_length=validation.MAX_NAME_LENGTH)
    format = forms.ChoiceField(
        choices=[("standard", "Standard Webhooks: signed JSON"), ("slack", "Slack: one line with a link")]
    )
    kinds = forms.MultipleChoiceField(
        label="Events",
        choices=[(name, kind.title) for name, kind in kinds.KINDS.items()],
        initial=SUGGESTED,
        widget=forms.CheckboxSelectMultiple,
        error_messages={"required": "Choose at least one."},
    )
    private = forms.BooleanField(label="Allow a private or local address", required=False)

    def __init__(self, data: Any, *, is_operator: bool) -> None:
        super().__init__(data)
        if not is_operator:
            del self.fields["private"]


def _once(request: UserRequest) -> Once:
    """Like `base.once`, with a keyed hash, since the form has the URL."""
    digest = managing.fingerprint(f"{request.path} {request.POST.urlencode()}")
    return Once(request.actor, f"form {digest}" if request.POST.get("once") else None, digest)


def _described(webhook: Webhook) -> dict[str, Any]:
    titles = [kinds.named(kind).title for kind in webhook.kinds]
    return {"webhook": webhook, "paused": managing.why_paused(webhook), "titles": titles}


def _webhook(request: UserRequest, slug: str, webhook_id: str) -> Webhook:
    tenant = access.tenant_for(request.actor, slug, manage=True)
    if (webhook := managing.webhook_for(request.actor, webhook_id)).tenant != tenant:
        raise access.not_found("webhook")
    return webhook


@page("GET", "POST")
def list_webhooks(request: UserRequest, slug: str) -> HttpResponse:
    actor = request.actor
    tenant = access.tenant_for(actor, slug, manage=True)
    form, created, secret = WebhookForm(post_data(request), is_operator=actor.is_operator), None, None
    if form.is_valid():
        with form.refusals_as_errors():
            created, secret = managing.create_webhook(
                tenant, actor=actor, once=_once(request), **form.cleaned_data
            )
            # Slack checks no signature.
            if secret is None or created.format == Webhook.Format.SLACK:
                messages.success(request, "Added the webhook. Send a test to see that it works.")
                return redirect("webhook", slug, created.id)
            form = WebhookForm(None, is_operator=actor.is_operator)
    return render_page(
        request,
        "webhooks/list.html",
        tenant,
        status=form.status,
        form=form,
        created=created,
        secret=secret,
        rows=[_described(each) for each in managing.webhooks_of(actor, tenant).order_by("created_at")],
    )


@page("GET")
def show_webhook(request: UserRequest, slug: str, webhook_id: str) -> HttpResponse:
    webhook = _webhook(request, slug, webhook_id)
    rows = paginate(request, webhook.deliveries.all(), order="-event")
    deliveries = [(each, kinds.named(each.kind).title) for each in rows["items"]]
    return render_page(
        request,
        "webhooks/webhook.html",
        webhook.tenant,
        rows=rows,
        deliveries=deliveries,
        **_described(webhook),
    )


@page("POST")
def send_test(request: UserRequest, slug: str, webhook_id: str) -> HttpResponse:
    webhook = _webhook(request, slug, webhook_id)
    with refusals_as_messages(request):
        managing.send_test(webhook, actor=request.actor)
    return redirect("webhook", slug, webhook.id)


@page("POST")
def resume(request: UserRequest, slug: str, webhook_id: str) -> HttpResponse:
    webhook = managing.resume_webhook(_webhook(request, slug, webhook_id), actor=request.actor)
    messages.success(request, "Resumed the webhook. You are now its owner.")
    return redirect("webhook", slug, webhook.id)


@page("POST")
def redeliver(request: UserRequest, slug: str, webhook_id: str, delivery_id: str) -> HttpResponse:
    webhook = _webhook(request, slug, webhook_id)
    managing.redeliver(managing.delivery_for(webhook, delivery_id), actor=request.actor)
    messages.success(request, "It will be sent again.")
    return redirect("webhook", slug, webhook.id)


@page("POST")
def delete(request: UserRequest, slug: str, webhook_id: str) -> HttpResponse:
    managing.delete_webhook(_webhook(request, slug, webhook_id), actor=request.actor)
    messages.success(request, "Deleted the webhook.")
    return redirect("webhooks", slug)


urlpatterns = [
    path("webhooks", list_webhooks, name="webhooks"),
    path("webhooks/<webhook_id>", show_webhook, name="webhook"),
    path("webhooks/<webhook_id>/test", send_test, name="test-webhook"),
    path("webhooks/<webhook_id>/resume", resume, name="resume-webhook"),
    path("webhooks/<webhook_id>/delete", delete, name="delete-webhook"),
    path("webhooks/<webhook_id>/deliveries/<delivery_id>/redeliver", redeliver, name="redeliver"),
]
