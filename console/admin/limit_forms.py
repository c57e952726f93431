"""The forms for a quota and for the host's capacity. `sessions` checks the values."""

from typing import Any

from django import forms

from console.pages.base import Form
from console.pages.charts import plain

MB_PER_GB = 1024


class LimitField(forms.FloatField):
    """Empty means the default."""

    def __init__(self, label: str, **options: Any) -> None:
        super().__init__(label=label, required=False, min_value=0, **options)

    def shown(self, value: float) -> str:
        return f"{value:.12g}"


class GigabytesField(LimitField):
    """Typed in GB, and cleaned to MB."""

    def shown(self, value: float) -> str:
        # Four places tell every MB from the next, so saving what is shown changes nothing.
        return super().shown(round(value / MB_PER_GB, 4))

    def clean(self, value: Any) -> int | None:
        gigabytes = super().clean(value)
        if gigabytes and gigabytes > (most := 10**9):
            raise forms.ValidationError(f"It must be at most {plain(most)}.")
        return None if gigabytes is None else round(gigabytes * MB_PER_GB)


class LimitsForm(Form):
    def __init__(self, data: Any, overrides: dict[str, float], defaults: object) -> None:
        super().__init__(data)
        for name, field in self.fields.items():
            assert isinstance(field, LimitField)
            field.widget.attrs["placeholder"] = plain(float(field.shown(getattr(defaults, name))))
            self.initial[name] = field.shown(overrides[name]) if name in overrides else None

    def changes(self) -> dict[str, float | None]:
        return {name: self.cleaned_data[name] for name in self.changed_data}


class QuotaForm(LimitsForm):
    max_running = LimitField("Running")
    max_queued = LimitField("Queued")
    max_sessions = LimitField("Sessions")
    cpus = LimitField("CPUs")
    memory_mb = GigabytesField("Memory (GB)")
    storage_mb = GigabytesField("Storage (GB)")
    weight = LimitField("Weight")

    def __init__(self, data: Any, overrides: dict[str, float], defaults: object) -> None:
        super().__init__(data, overrides, defaults)
        # This also scrolls the list to the row.
        self.fields["max_running"].widget.attrs["autofocus"] = True


class CapacityForm(LimitsForm):
    max_running = LimitField("Running sessions")
    cpus = LimitField("CPUs")
    memory_mb = GigabytesField("Memory (GB)")
