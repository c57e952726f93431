"""The forms that create and change a session. `sessions` validates the values."""

from typing import Any

from django import forms
from django.conf import settings
from django.template.defaultfilters import filesizeformat

from console.pages.base import Form, HostsField
from console.pages.filters import label
from sessions.catalog import available
from sessions.content import inputs, uploads
from sessions.core import validation
from sessions.core.actors import Actor
from sessions.egress import grants
from sessions.models import Credential, Session, Tenant, Upload


class PairsField(forms.CharField):
    """Lines of `name=value`."""

    def __init__(self, *, example: str, **options: Any) -> None:
        widget = forms.Textarea({"rows": 3, "placeholder": example, "spellcheck": "false"})
        super().__init__(required=False, widget=widget, **options)

    def clean(self, value: Any) -> dict[str, str]:
        pairs = {}
        for number, line in enumerate(super().clean(value).split("\n"), 1):
            name, equals, text = line.removesuffix("\r").partition("=")
            if equals:
                pairs[name.strip()] = text
            elif name.strip():
                raise forms.ValidationError(f"Line {number} has no equals sign. Write it as name=value.")
        return pairs

    def has_changed(self, initial: Any, data: Any) -> bool:
        return (initial or "").split() != (data or "").split()


class SettingsForm(Form):
    name = forms.CharField(required=False, max_length=validation.MAX_NAME_LENGTH)
    idle_seconds = forms.IntegerField(
        label="Idle timeout (seconds)",
        required=False,
        help_text="Suspend the session once it has been idle this long.",
    )
    max_awake_seconds = forms.IntegerField(
        label="Maximum awake time (seconds)",
        required=False,
        widget=forms.NumberInput({"placeholder": "No limit"}),
        help_text="The session is then suspended even if it is busy.",
    )
    labels = PairsField(
        example="project=website", help_text="One name=value per line. You can search by label."
    )
    credentials = forms.MultipleChoiceField(
        required=False,
        widget=forms.CheckboxSelectMultiple,
        error_messages={"invalid_choice": "%(value)s has been revoked, or you may not use it."},
        help_text="Each new terminal and command gets a placeholder in the variable.",
    )
    network = forms.ChoiceField(
        required=False,
        widget=forms.RadioSelect,
        choices=[("all", "All allowed hosts"), ("listed", "Only some hosts"), ("none", "No access")],
        initial="all",
    )
    egress = HostsField(
        label="Hosts",
        example="api.example.com",
        required=False,
        help_text="One per line, with no port. The list can only narrow the tenant's rules.",
    )

    @classmethod
    def of(cls, session: Session, actor: Actor, data: Any) -> "SettingsForm":
        labels = "\n".join(f"{name}={label(value)}" for name, value in session.labels.items())
        usable = (grants.usable(grant, session) for grant in session.grants.select_related("credential"))
        held = {credential.name: credential for credential in usable if credential}
        network = "all" if session.egress is None else "listed" if session.egress else "none"
        shown = {"labels": labels, "credentials": list(held), "network": network}
        form = cls(data, initial=vars(session) | shown)
        # Those that it holds are offered too, or a manager's Save would take away the owner's own.
        form.set_credential_choices(grants.grantable(session, actor) | held)
        return form

    def set_credential_choices(self, catalog: dict[str, Credential]) -> None:
        choices = [
            (name, f"{name}, in {credential.env}{' (shared)' if credential.shared else ''}")
            for name, credential in sorted(catalog.items())
        ]
        self.set_choices("credentials", choices)

    def clean_egress(self) -> list[str] | None:
        network, hosts = self.cleaned_data.get("network"), self.cleaned_data["egress"]
        if network == "listed" and not hosts:
            raise forms.ValidationError("Name at least one host.")
        # A form that makes no choice must not widen the list.
        return {"all": None, "listed": hosts, "none": []}.get(network or "", self.initial.get("egress"))

    def changes(self) -> dict[str, Any]:
        changed = [name for name in self.changed_data if name not in ("network", "egress")]
        if self.cleaned_data["egress"] != self.initial["egress"]:
            changed.append("egress")
        return {name: self.cleaned_data[name] for name in changed}


def _describe(upload: Upload) -> str:
    return f"{label(upload.name)} ({filesizeformat(upload.size)}, {upload.created_at:%Y-%m-%d %H:%M} UTC)"


def _class_label(chosen: available.RuntimeClass) -> str:
    if chosen.unavailable:
        return f"{chosen.name} (cannot run now)"
    drawbacks = {"no isolation": not chosen.isolates, "keeps files only": chosen.keeps == Session.Kept.FILES}
    notes = ", ".join(text for text, applies in drawbacks.items() if applies)
    return f"{chosen.name} ({notes})" if notes else chosen.name


class NewSessionForm(SettingsForm):
    image = forms.CharField(required=False, widget=forms.Select)
    runtime_class = forms.CharField(required=False, widget=forms.Select)
    priority = forms.ChoiceField(
        required=False,
        choices=Session.Priority.choices,
        help_text="When the host is at capacity, batch sessions wait longer.",
    )
    inputs = forms.MultipleChoiceField(
        label="Uploads",
        required=False,
        widget=forms.CheckboxSelectMultiple,
        error_messages={"invalid_choice": "One of those uploads has been deleted, or is not yours."},
        help_text="The session gets a read-only copy of each under /input.",
    )
    env = PairsField(
        label="Environment", example="EDITOR=vim", help_text="One NAME=value per line. Not for secrets."
    )
    cpus = forms.FloatField(label="CPUs", required=False)
    memory_mb = forms.IntegerField(label="Memory (MB)", required=False)
    disk_mb = forms.IntegerField(label="Disk (MB)", required=False)
    processes = forms.IntegerField(required=False)
    output_mb = forms.IntegerField(label="Stored output (MB)", required=False)

    def __init__(self, data: Any, tenant: Tenant, actor: Actor) -> None:
        defaults = {"image": available.DEFAULT_IMAGE, "idle_seconds": settings.IDLE_SECONDS}
        super().__init__(data, initial=available.default_limits() | defaults)
        self.fields["name"].widget.attrs |= {"autofocus": True, "placeholder": "Optional"}
        self.set_credential_choices(grants.grantable(Session(tenant=tenant, owner=actor.user), actor))
        newest = uploads.uploads_for(actor).filter(tenant=tenant).order_by("-created_at")[: inputs.MAX_INPUTS]
        self.set_choices("inputs", [(str(upload.id), _describe(upload)) for upload in newest])

    def preselect(self, upload: Upload) -> None:
        """Also one that is too old for the list."""
        others = [choice for choice in self.fields["inputs"].widget.choices if choice[0] != str(upload.id)]
        self.set_choices("inputs", [(str(upload.id), _describe(upload)), *others])
        self.initial["inputs"] = [str(upload.id)]

    def set_catalog_choices(self, catalog: available.Catalog, tenant: Tenant) -> None:
        images = [image.name for image in catalog.images if not image.revoked] or [available.DEFAULT_IMAGE]
        self.fields["image"].widget.choices = [(name, name) for name in images]
        self.fields["runtime_class"].widget.choices = [
            (each.name, _class_label(each)) for each in catalog.open_to(tenant.runtime_classes)
        ]

    def limit_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in available.MIN_LIMITS]

    def arguments(self) -> dict[str, Any]:
        requested = {name: value for name, value in self.cleaned_data.items() if value not in (None, "")}
        requested.pop("network", None)
        limits = {name: requested.pop(name) for name in available.MIN_LIMITS if name in requested}
        return requested | {"limits": limits}
