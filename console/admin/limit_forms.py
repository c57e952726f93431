"""The forms for a quota and for the host's capacity. `sessions` checks the values."""

from typing import Any

from django import forms

from console.pages.charts import plain
from console.pages.edit_forms import Edited, EditForm, Values
from sessions.models import Installation

MB_PER_GB = 1024


class LimitField(forms.FloatField):
    """Empty means the default."""

    def __init__(self, label: str, **options: Any) -> None:
        super().__init__(label=label, required=False, min_value=0, **options)

    def shown(self, value: float) -> str:
        return str(value).removesuffix(".0")

    def prepare_value(self, value: Any) -> Any:
        return self.shown(value) if isinstance(value, int | float) else value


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


class LimitsForm(EditForm[Edited]):
    def __init__(self, data: Any, instance: Edited, attribute: str, defaults: object) -> None:
        """`attribute` names the instance's dictionary of the limits that differ from `defaults`."""
        self._attribute = attribute
        super().__init__(data, instance)
        for name, field in self.fields.items():
            field.widget.attrs["placeholder"] = plain(float(field.prepare_value(getattr(defaults, name))))

    def stored(self) -> Values:
        return {name: getattr(self.instance, self._attribute).get(name) for name in self.fields}


class QuotaForm(LimitsForm[Edited]):
    max_running = LimitField("Running")
    max_queued = LimitField("Queued")
    max_sessions = LimitField("Sessions")
    cpus = LimitField("CPUs")
    memory_mb = GigabytesField("Memory (GB)")
    storage_mb = GigabytesField("Storage (GB)")
    gpus = LimitField("GPUs")
    weight = LimitField("Weight")

    def __init__(self, data: Any, instance: Edited, attribute: str, defaults: object) -> None:
        super().__init__(data, instance, attribute, defaults)
        # This also scrolls the list to the row.
        self.fields["max_running"].widget.attrs["autofocus"] = True


class CapacityForm(LimitsForm[Installation]):
    max_running = LimitField("Running sessions")
    cpus = LimitField("CPUs")
    memory_mb = GigabytesField("Memory (GB)")
