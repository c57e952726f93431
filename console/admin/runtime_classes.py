"""The operator's pages of runtime classes."""

from functools import partial
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.db.models import Count
from django.http import Http404, HttpResponse
from django.shortcuts import redirect

from console.pages.base import UserRequest, once, post_data, refusals_as_messages, render_page
from console.pages.edit_forms import EditForm, Values
from runtimes.drivers import DRIVERS, with_defaults
from sessions.catalog import available, runtime_classes
from sessions.core import access, locks
from sessions.core.errors import Unavailable
from sessions.models import RuntimeClass, Session


class ClassForm(EditForm[RuntimeClass]):
    name = forms.CharField(widget=forms.TextInput({"placeholder": "strict", "autofocus": True}))
    allow_root = forms.BooleanField(
        label="Allow root", required=False, help_text="Root inside the sandbox, if the driver supports it."
    )
    overhead_mb = forms.IntegerField(
        label="Memory overhead (MB)",
        required=False,
        widget=forms.NumberInput({"placeholder": "Driver default"}),
        help_text="Host memory reserved for each new session, on top of its own limit.",
    )
    force = forms.BooleanField(
        label="Change it even if its sessions lose their processes",
        required=False,
        help_text="Changing options or disallowing root suspends them. They resume with their files only.",
    )

    def __init__(self, data: Any, row: RuntimeClass) -> None:
        super().__init__(data, row)
        self._options = DRIVERS[row.driver].options
        for name, option in self._options.items():
            choices = [(each, each) for each in option.choices]
            self.fields[name] = forms.CharField() if option.names else forms.ChoiceField(choices=choices)
            self.fields[name].label, self.fields[name].help_text = name, option.summary
        del self.fields["name" if row.name else "force"]
        self.order_fields(["name", *self._options])

    def stored(self) -> Values:
        row = self.instance
        options = with_defaults(row.driver, row.options)
        return {"allow_root": row.allow_root, "overhead_mb": row.overhead_mb, **options}

    def reload(self) -> None:
        # A built-in class has no row until it is first changed.
        if (row := available.defined_classes().get(self.instance.name)) is None:
            raise RuntimeClass.DoesNotExist
        self.instance = row

    def arguments(self, values: Values) -> Values:
        options = {name: value for name, value in values.items() if name in self._options}
        return {name: value for name, value in values.items() if name not in options} | {"options": options}


def list_classes(request: UserRequest) -> HttpResponse:
    try:
        catalog = available.current().runtime_classes
    except Unavailable as refusal:
        return render_page(request, "admin/classes.html", node_down=refusal.detail)
    unended = access.sessions_for(request.actor).filter(state__in=Session.UNENDED)
    counts = dict(unended.order_by("runtime_class").values_list("runtime_class").annotate(Count("id")))
    return render_page(
        request,
        "admin/classes.html",
        rows=[(each, counts.get(each.name, 0)) for each in catalog],
        drivers={name: DRIVERS[name].title for name in settings.RUNTIMES},
    )


def new_class(request: UserRequest, driver: str) -> HttpResponse:
    if driver not in settings.RUNTIMES:
        raise Http404
    form = ClassForm(post_data(request), RuntimeClass(driver=driver))
    if form.is_valid():
        with form.refusals_as_errors():
            created = runtime_classes.create_class(
                driver=driver, **form.arguments(form.cleaned_data), actor=request.actor, once=once(request)
            )
            messages.success(
                request, f"Created {created}. Allow it in the settings of each tenant that may use it."
            )
            return redirect("admin:classes")
    return render_page(
        request, "admin/class.html", status=form.status, form=form, driver=DRIVERS[driver].title
    )


def change_class(request: UserRequest, class_name: str) -> HttpResponse:
    row = runtime_classes.class_for(request.actor, class_name)
    form = ClassForm(post_data(request), row)
    if form.is_valid():
        with form.refusals_as_errors():
            change = partial(runtime_classes.change_class, row, force=form.cleaned_data["force"])
            form.save(
                lambda changes: change(**form.arguments(changes), actor=request.actor), locks.EVERYTHING
            )
            messages.success(request, f"Saved {row}.")
            return redirect("admin:classes")
    return render_page(
        request,
        "admin/class.html",
        status=form.status,
        form=form,
        name=row.name,
        driver=DRIVERS[row.driver].title,
        built_in=row.name in settings.RUNTIMES,
    )


def delete_class(request: UserRequest, class_name: str) -> HttpResponse:
    row = runtime_classes.class_for(request.actor, class_name)
    with refusals_as_messages(request):
        runtime_classes.delete_class(row, actor=request.actor)
        messages.success(request, f"Deleted {class_name}.")
    return redirect("admin:classes")
