"""The forms that add and change a credential. `sessions` validates the values."""

from typing import Any

from django import forms

from console.pages.base import NO_AUTOCORRECT, Form, HostsField
from console.pages.edit_forms import EditForm, Values
from sessions.egress.credentials import DEFAULT_USERNAME
from sessions.egress.kinds import OPTIONS, SECRETS
from sessions.models import Credential

Kind = Credential.Kind

_ONLY_FOR: dict[str, tuple[str, ...]] = {
    Kind.STATIC: ("secret",),
    Kind.OAUTH2: ("token_url", "client_id", "client_secret", "refresh_token", "scope"),
}


def _text(example: str = "", *, required: bool = False, **options: Any) -> forms.CharField:
    widget = forms.TextInput({"placeholder": example, **NO_AUTOCORRECT})
    return forms.CharField(required=required, widget=widget, **options)


class SecretField(forms.CharField):
    def __init__(self, **options: Any) -> None:
        # With `off`, a browser would still fill in the visitor's own password, to be sent to the hosts.
        widget = forms.PasswordInput({"autocomplete": "new-password"}, render_value=False)
        super().__init__(required=False, widget=widget, **options)


class CredentialForm(Form):
    hosts = HostsField(
        example="api.example.com",
        required=True,
        help_text="One host or host:port per line. The secret is sent only to these, over TLS. "
        "With http:// it is sent unencrypted, which needs the operator's private rule for that host.",
    )
    secret = SecretField(help_text="An API key, a token or a password.")
    token_url = _text("https://login.example.com/oauth/token", label="Token URL")
    client_id = _text(label="Client ID")
    client_secret = SecretField()
    refresh_token = SecretField(help_text="Without one, the client credentials grant is used.")
    scope = _text("Optional")
    username = _text(
        DEFAULT_USERNAME, label="Git user", help_text="The user name that git sends with the secret."
    )
    shared = forms.BooleanField(
        label="Share it with the tenant",
        required=False,
        help_text="Any member can then give it to a session.",
    )

    def __init__(self, data: Any, *, may_share: bool, **options: Any) -> None:
        super().__init__(data, **options)
        if not may_share:
            del self.fields["shared"]

    def clean_username(self) -> str:
        return self.cleaned_data["username"] or DEFAULT_USERNAME

    def dropped_a_secret(self) -> bool:
        """Whether a secret was submitted, and is missing from the form as it is shown again."""
        return any(isinstance(field.field, SecretField) and field.data for field in self)

    def _values_for(self, kind: str) -> dict[str, Any]:
        other_kinds = [name for other, names in _ONLY_FOR.items() if other != kind for name in names]
        return {name: value for name, value in self.cleaned_data.items() if name not in other_kinds}


class NewCredentialForm(CredentialForm):
    name = _text("my-api", required=True, help_text="Sessions request the credential by this name.")
    env = _text(
        "API_KEY",
        required=True,
        label="Variable",
        help_text="The environment variable that holds the placeholder.",
    )
    kind = forms.ChoiceField(
        choices=[(Kind.STATIC, "Static secret"), (Kind.OAUTH2, "OAuth 2, renewed by Stockade")],
        initial=Kind.STATIC,
        widget=forms.RadioSelect,
    )

    def arguments(self) -> dict[str, Any]:
        values = self._values_for(self.cleaned_data["kind"])
        return {name: value for name, value in values.items() if value != ""}


class ChangeCredentialForm(EditForm[Credential], CredentialForm):
    def __init__(self, data: Any, credential: Credential, *, may_share: bool) -> None:
        super().__init__(data, credential, may_share=may_share)
        for field in self.fields.values():
            if isinstance(field, SecretField):
                field.widget.attrs["placeholder"] = "Unchanged"

    def stored(self) -> Values:
        names = [name for name in self.fields if name not in SECRETS]
        return {
            name: self.instance.options.get(name, "") if name in OPTIONS else getattr(self.instance, name)
            for name in [*names, "version"]
        }

    def typed(self) -> Values:
        return self._values_for(self.instance.kind)

    def _new_secrets(self) -> Values:
        return {name: value for name, value in self.typed().items() if name in SECRETS and value}

    def must_be_seen(self) -> tuple[str, ...]:
        # A secret must not go to a host that whoever typed it has not seen, or replace a newer one unnoticed.
        return ("hosts", "token_url", "version") if self._new_secrets() else ()

    def describe(self, name: str, value: Any) -> str:
        return "rotated the credential" if name == "version" else super().describe(name, value)

    def changes(self) -> Values:
        return super().changes() | self._new_secrets()
