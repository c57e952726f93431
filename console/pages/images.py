"""A tenant's own images, and the form that imports one."""

from contextlib import suppress

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from console.pages.base import NO_AUTOCORRECT, Form, UserRequest, once, page, post_data, render_page
from sessions.catalog import available, tenant_images
from sessions.core import access
from sessions.core.errors import Unavailable
from sessions.egress import grants
from sessions.lifecycle import image_imports


class ImportForm(Form):
    name = forms.CharField(widget=forms.TextInput({"placeholder": "tools", **NO_AUTOCORRECT}))
    source = forms.CharField(
        widget=forms.TextInput({"placeholder": "docker://registry.example.com/tools:1.4", **NO_AUTOCORRECT})
    )
    credential = forms.CharField(required=False, widget=forms.Select)


@page("GET", "POST")
def list_images(request: UserRequest, slug: str) -> HttpResponse:
    actor = request.actor
    tenant = access.tenant_for(actor, slug, manage=request.method == "POST")
    form = ImportForm(post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            image_imports.import_image(tenant, actor=actor, once=once(request), **form.cleaned_data)
            return redirect("images", slug)
    names = sorted(grants.own_and_shared(tenant, actor.user))
    form.fields["credential"].widget.choices = [("", "None"), *((name, name) for name in names)]
    shared = []
    with suppress(Unavailable):
        shared = [image.name for image in available.current().images_of(None)]
    return render_page(
        request,
        "images/list.html",
        tenant,
        status=form.status,
        form=form,
        images=tenant_images.images_for(actor, slug).order_by("name", "created_at"),
        revoked=available.revoked_digests(),
        shared=shared,
    )


@page("POST")
def delete_image(request: UserRequest, slug: str, image_id: str) -> HttpResponse:
    image = tenant_images.imports_for(request.actor, image_id, slug)[0]
    image_imports.delete_image(image, actor=request.actor)
    messages.success(request, f"Deleted the image {image}.")
    return redirect("images", slug)
