"""The operator's pages of nodes."""

from collections.abc import Callable
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.db.models import Count, Q
from django.http import HttpResponse
from django.shortcuts import redirect, render

from console.pages import gauges
from console.pages.base import (
    NO_AUTOCORRECT,
    Form,
    UserRequest,
    is_fetch,
    post_data,
    redirect_back,
    refusals_as_messages,
    render_page,
)
from sessions.capacity import host_capacity
from sessions.lifecycle import draining, holdings
from sessions.models import Session
from sessions.nodes import managing


class NodeForm(Form):
    name = forms.CharField(
        widget=forms.TextInput({"placeholder": "node-2", **NO_AUTOCORRECT}),
        help_text="Its STOCKADE_NODE_NAME.",
    )
    url = forms.CharField(
        label="Address",
        widget=forms.TextInput({"placeholder": "tls://node.example.com:7443", **NO_AUTOCORRECT}),
        help_text="It must be running.",
    )


def list_nodes(request: UserRequest) -> HttpResponse:
    form = NodeForm(post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            added = managing.add_node(**form.cleaned_data, actor=request.actor)
            messages.success(request, f"Added {added}.")
            return redirect("admin:node", added.name)
    asleep = Session.objects.filter(state__in=Session.ASLEEP, generation__gt=0, in_bucket=False)
    unstored = dict(asleep.order_by("node").values_list("node").annotate(Count("pk")))
    rows = [
        (report.node, gauges.node_bars(report), unstored.get(report.node.name, 0))
        for report in host_capacity.nodes_with_use(list(managing.nodes_for(request.actor)))
    ]
    context = {"rows": rows, "has_bucket": settings.HAS_BUCKET}
    if is_fetch(request):
        return render(request, "admin/node_rows.html", context)
    return render_page(request, "admin/nodes.html", status=form.status, form=form, **context)


def show_node(request: UserRequest, node_name: str) -> HttpResponse:
    node = managing.node_for(request.actor, node_name)
    asleep = Q(state__in=Session.ASLEEP)
    context: dict[str, Any] = {
        "node": node,
        "bars": gauges.node_bars(host_capacity.nodes_with_use([node])[0]),
        "has_bucket": settings.HAS_BUCKET,
        "is_only_node": managing.nodes_for(request.actor).count() == 1,
        "counts": node.sessions.filter(state__in=Session.UNENDED).aggregate(
            awake=Count("pk", ~asleep),
            asleep=Count("pk", asleep),
            stored=Count("pk", asleep & Q(in_bucket=True)),
        ),
    }
    if settings.HAS_BUCKET:
        context |= {"holdings": holdings.listed(node), "holding_count": holdings.count(node)}
    if is_fetch(request):
        return render(request, "admin/node_parts.html", context)
    return render_page(request, "admin/node.html", **context)


def change_state(request: UserRequest, node_name: str, change: Callable[..., None]) -> HttpResponse:
    node = managing.node_for(request.actor, node_name)
    with refusals_as_messages(request):
        change(node, actor=request.actor)
        messages.success(request, f"{node} is {node.state}.")
    return redirect_back(request, "admin:nodes")


def remove_node(request: UserRequest, node_name: str) -> HttpResponse:
    node = managing.node_for(request.actor, node_name)
    with refusals_as_messages(request):
        draining.remove_node(node, actor=request.actor, force=request.GET.get("force") == "true")
        messages.success(request, f"Removed {node}.")
        return redirect("admin:nodes")
    return redirect("admin:node", node.name)
