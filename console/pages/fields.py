"""Form fields for credentials and network rules."""

from typing import Any

from django import forms

from console.pages.base import NO_AUTOCORRECT


def text(example: str = "", *, required: bool = False, **options: Any) -> forms.CharField:
    widget = forms.TextInput({"placeholder": example, **NO_AUTOCORRECT})
    return forms.CharField(required=required, widget=widget, **options)


class _AlwaysEmptyTextarea(forms.Textarea):
    def format_value(self, value: Any) -> None:
        return None


class SecretField(forms.CharField):
    """Its value is never sent back to the browser."""

    def __init__(self, *, lines: bool = False, **options: Any) -> None:
        # With `off`, a browser would still fill in the visitor's own password, to be sent to the hosts.
        password = forms.PasswordInput({"autocomplete": "new-password"}, render_value=False)
        widget = _AlwaysEmptyTextarea({"rows": 4, **NO_AUTOCORRECT}) if lines else password
        super().__init__(required=False, widget=widget, **options)


class LinesField(forms.CharField):
    """A list for which empty means anything. Its cleaned value stays text, for `parse`.

    As a list, an edit form could merge two people's removals, and so leave no limit at all.
    """

    def __init__(self, example: str, **options: Any) -> None:
        options.setdefault("widget", forms.Textarea({"rows": 2, "placeholder": example, **NO_AUTOCORRECT}))
        super().__init__(required=False, **options)

    def parse(self, value: str) -> Any:
        return [line.strip() for line in value.splitlines() if line.strip()]

    def unparse(self, value: Any) -> str:
        return "\n".join(value)

    def to_python(self, value: Any) -> str:
        return self.unparse(self.parse(value or ""))


class PathsField(LinesField):
    def __init__(self) -> None:
        super().__init__(
            "Any", help_text="One per line, such as /repos/acme/**. * is one segment, ** any number."
        )


class MethodsField(LinesField):
    def __init__(self) -> None:
        widget = forms.TextInput({"placeholder": "Any", **NO_AUTOCORRECT})
        super().__init__("", widget=widget, help_text="Such as GET, HEAD. A websocket needs WEBSOCKET.")

    def parse(self, value: str) -> list[str]:
        return value.upper().replace(",", " ").split()

    def unparse(self, value: Any) -> str:
        return ", ".join(value)


class PermissionsField(LinesField):
    def parse(self, value: str) -> dict[str, str]:
        pairs = (line.replace(":", "=").partition("=") for line in super().parse(value))
        return {name.strip(): level.strip() for name, _, level in pairs}

    def unparse(self, value: Any) -> str:
        return "\n".join(f"{name}={level}" for name, level in dict(value).items())


def _lines_fields(form: forms.Form) -> dict[str, LinesField]:
    return {name: field for name, field in form.fields.items() if isinstance(field, LinesField)}


def parsed(form: forms.Form, values: dict[str, Any]) -> dict[str, Any]:
    fields = _lines_fields(form)
    return values | {name: fields[name].parse(values[name]) for name in fields.keys() & values}


def unparsed(form: forms.Form, values: dict[str, Any]) -> dict[str, Any]:
    fields = _lines_fields(form)
    return values | {name: fields[name].unparse(values[name]) for name in fields.keys() & values}
