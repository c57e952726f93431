"""The forms that create and change a session. `sessions` validates the values."""

from typing import Any

from django import forms
from django.conf import settings
from django.db.models import Q
from django.template.defaultfilters import filesizeformat

from console.pages.base import Form, HostsField
from console.pages.edit_forms import EditForm, Values
from console.pages.filters import label
from runtimes.drivers import gpu_resource
from sessions.catalog import available, templates
from sessions.content import inputs, uploads
from sessions.core import validation
from sessions.core.actors import Actor
from sessions.egress import grants
from sessions.models import Credential, Session, Template, Tenant, Upload


class PairsField(forms.CharField):
    """Lines of `name=value`."""

    def __init__(self, *, example: str, **options: Any) -> None:
        widget = forms.Textarea({"rows": 3, "placeholder": example, "spellcheck": "false"})
        super().__init__(required=False, strip=False, widget=widget, **options)

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(map("=".join, value.items())) if isinstance(value, dict) else value

    def clean(self, value: Any) -> dict[str, str]:
        pairs = {}
        for number, line in enumerate(super().clean(value).split("\n"), 1):
            name, equals, text = line.removesuffix("\r").partition("=")
            if equals:
                pairs[name.strip()] = text
            elif name.strip():
                raise forms.ValidationError(f"Line {number} has no equals sign. Write it as name=value.")
        return pairs


class SessionForm(Form):
    """The fields that a session is made with and that can be changed later."""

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
    env = PairsField(
        label="Environment", example="EDITOR=vim", help_text="One NAME=value per line. Not for secrets."
    )
    cpus = forms.FloatField(label="CPUs", required=False)
    memory_mb = forms.IntegerField(label="Memory (MB)", required=False)
    disk_mb = forms.IntegerField(label="Disk (MB)", required=False)
    processes = forms.IntegerField(required=False)
    output_mb = forms.IntegerField(label="Stored output (MB)", required=False)
    gpus = forms.IntegerField(label="GPUs", required=False)
    offers_gpus = False

    def limit_fields(self) -> list[forms.BoundField]:
        shows_gpus = self.offers_gpus or self["gpus"].value() not in (None, "", 0, "0")
        return [self[name] for name in available.MIN_LIMITS if name != "gpus" or shows_gpus]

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
        return {"listed": hosts, "none": []}.get(network or "")


class SettingsForm(EditForm[Session], SessionForm):
    """Here `network` is "all", "none" or a list. As an empty list, "none" would merge with added hosts."""

    allow_restart = forms.BooleanField(
        label="Restart if the new limits need it",
        required=False,
        help_text="A restart ends its processes, and keeps its files.",
    )

    @classmethod
    def of(cls, session: Session, actor: Actor, data: Any) -> "SettingsForm":
        form = cls(data, session)
        form.offers_gpus = bool(
            gpu_resource(session.runtime.get("driver", "gvisor"), session.runtime.get("options", {}))
        )
        # Those that it holds are offered too, or a manager's Save would take away the owner's own.
        form.set_credential_choices(grants.grantable(session, actor) | form._held())
        return form

    def _held(self) -> dict[str, Credential]:
        session = self.instance
        usable = (grants.usable(grant, session) for grant in session.grants.select_related("credential"))
        return {credential.name: credential for credential in usable if credential}

    def stored(self) -> Values:
        session = self.instance
        return {
            "name": session.name.strip(),
            "idle_seconds": session.idle_seconds,
            "max_awake_seconds": session.max_awake_seconds,
            "labels": {name: label(value) for name, value in session.labels.items()},
            "env": {name: label(value) for name, value in session.env.items()},
            "gpus": session.gpus,
            **session.limits,
            "credentials": list(self._held()),
            "network": "all" if session.egress is None else session.egress or "none",
        }

    def typed(self) -> Values:
        # A page from before it had these fields must not reset them.
        absent = {"env", *available.MIN_LIMITS} - self.data.keys()
        typed = {name: value for name, value in self.cleaned_data.items() if name not in absent}
        # A form that makes no choice must not widen the list.
        network = typed.pop("network")
        return typed | ({"network": typed["egress"] or network} if network else {})

    def field_values(self, values: Values) -> Values:
        network = values["network"] or "none"
        is_listed = isinstance(network, list)
        return values | {
            "network": "listed" if is_listed else network,
            "egress": network if is_listed else [],
        }

    def changes(self) -> Values:
        changes = super().changes()
        if "network" in changes:
            network = changes.pop("network")
            changes["egress"] = None if network == "all" else [] if network == "none" else network
        # A value that was left alone keeps the characters that the page showed as escapes.
        for pairs in changes.keys() & {"labels", "env"}:
            for name, value in getattr(self.instance, pairs).items():
                if changes[pairs].get(name) == label(value):
                    changes[pairs][name] = value
        limits = {name: changes.pop(name) for name in available.MIN_LIMITS if name in changes}
        return changes | {"limits": limits, "allow_restart": self.cleaned_data["allow_restart"]}


def _describe(upload: Upload) -> str:
    return f"{label(upload.name)} ({filesizeformat(upload.size)}, {upload.created_at:%Y-%m-%d %H:%M} UTC)"


def _class_label(chosen: available.RuntimeClass) -> str:
    if chosen.unavailable:
        return f"{chosen.name} (cannot run now)"
    drawbacks = {"no isolation": not chosen.isolates, "keeps files only": chosen.keeps == Session.Kept.FILES}
    notes = ", ".join(text for text, applies in drawbacks.items() if applies)
    return f"{chosen.name} ({notes})" if notes else chosen.name


def _template_choice(template: Template) -> tuple[str, str]:
    return str(template.id), f"{template}, by {template.maker.name}{' (shared)' if template.shared else ''}"


class NewSessionForm(SessionForm):
    template = forms.CharField(
        required=False,
        widget=forms.Select,
        help_text="It brings its image, runtime class and environment, and any limits that you leave alone.",
    )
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

    def __init__(self, data: Any, tenant: Tenant, actor: Actor) -> None:
        defaults = {"image": available.DEFAULT_IMAGE, "idle_seconds": settings.IDLE_SECONDS}
        super().__init__(data, initial=available.default_limits() | defaults)
        self.fields["name"].widget.attrs |= {"autofocus": True, "placeholder": "Optional"}
        self.set_credential_choices(grants.grantable(Session(tenant=tenant, owner=actor.user), actor))
        newest = uploads.uploads_for(actor).filter(tenant=tenant).order_by("-created_at")[: inputs.MAX_INPUTS]
        self.set_choices("inputs", [(str(upload.id), _describe(upload)) for upload in newest])
        usable = templates.templates_for(actor).filter(
            Q(maker=actor.user) | Q(shared=True), tenant=tenant, state=Template.State.READY
        )
        self.fields["template"].widget.choices = [
            ("", "None"),
            *map(_template_choice, usable.order_by("name")),
        ]

    def preselect_template(self, template: Template) -> None:
        """Also another member's, which a manager may try before sharing it."""
        widget, choice = self.fields["template"].widget, _template_choice(template)
        widget.choices = list(dict([*widget.choices, choice]).items())
        self.initial.update(template.checkpoint.limits if template.checkpoint else {}, template=choice[0])

    def preselect(self, upload: Upload) -> None:
        """Also one that is too old for the list."""
        others = [choice for choice in self.fields["inputs"].widget.choices if choice[0] != str(upload.id)]
        self.set_choices("inputs", [(str(upload.id), _describe(upload)), *others])
        self.initial["inputs"] = [str(upload.id)]

    def set_catalog_choices(self, catalog: available.Catalog, tenant: Tenant) -> None:
        self.fields["image"].widget.choices = [
            (image.name, f"{image.name} (built on first use)" if image.build else image.name)
            for image in catalog.images_of(tenant)
            if not image.revoked
        ] or [(available.DEFAULT_IMAGE, available.DEFAULT_IMAGE)]
        if revoked := ", ".join(image.name for image in catalog.images_of(tenant) if image.revoked):
            reason = f"The operator has revoked {revoked}. No session can start on a revoked image."
            self.fields["image"].help_text = reason
        self.fields["runtime_class"].widget.choices = [
            (each.name, _class_label(each)) for each in catalog.open_to(tenant.runtime_classes)
        ]
        self.offers_gpus = any(each.gives_gpus for each in catalog.open_to(tenant.runtime_classes))

    def arguments(self) -> dict[str, Any]:
        requested = {name: value for name, value in self.cleaned_data.items() if value not in (None, "")}
        requested.pop("network", None)
        limits = {name: requested.pop(name) for name in available.MIN_LIMITS if name in requested}
        if "template" in requested:
            requested = {
                name: value for name, value in requested.items() if name not in ("image", "runtime_class")
            }
            limits = {name: value for name, value in limits.items() if name in self.changed_data}
        return requested | {"limits": limits}
