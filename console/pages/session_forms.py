"""The forms that make and change a session. `sessions` checks the values; these only read them."""

from typing import Any

from django import forms
from django.conf import settings

from console.pages.base import Form
from console.pages.filters import label
from sessions import catalog, checks
from sessions.models import Session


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
    name = forms.CharField(required=False, max_length=checks.MAX_NAME_LENGTH)
    idle_seconds = forms.IntegerField(
        label="Idle time (seconds)", required=False, help_text="It is suspended after this long without work."
    )
    max_awake_seconds = forms.IntegerField(
        label="Longest time awake (seconds)",
        required=False,
        widget=forms.NumberInput({"placeholder": "No limit"}),
        help_text="It is then suspended even if it is busy.",
    )
    labels = PairsField(example="project=website", help_text="One name=value a line, to find it by.")

    @classmethod
    def of(cls, session: Session, data: Any) -> "SettingsForm":
        labels = "\n".join(f"{name}={label(value)}" for name, value in session.labels.items())
        return cls(data, initial=vars(session) | {"labels": labels})


class NewSessionForm(SettingsForm):
    image = forms.CharField(required=False, widget=forms.Select)
    env = PairsField(
        label="Environment", example="EDITOR=vim", help_text="One NAME=value a line. Not for secrets."
    )
    cpus = forms.FloatField(label="CPUs", required=False)
    memory_mb = forms.IntegerField(label="Memory (MB)", required=False)
    disk_mb = forms.IntegerField(label="Disk (MB)", required=False)
    processes = forms.IntegerField(required=False)
    output_mb = forms.IntegerField(label="Kept output (MB)", required=False)

    def __init__(self, data: Any) -> None:
        usual = {"image": catalog.DEFAULT_IMAGE, "idle_seconds": settings.IDLE_SECONDS}
        super().__init__(data, initial=catalog.default_limits() | usual)
        self.fields["name"].widget.attrs |= {"autofocus": True, "placeholder": "Optional"}

    def limit_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in catalog.MIN_LIMITS]

    def arguments(self) -> dict[str, Any]:
        asked = {name: value for name, value in self.cleaned_data.items() if value not in (None, "")}
        limits = {name: asked.pop(name) for name in catalog.MIN_LIMITS if name in asked}
        return asked | {"limits": limits}
