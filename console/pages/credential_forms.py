"""The forms that add, change and test a credential. `sessions` validates the values."""

from typing import Any

from django import forms

from console.pages.base import Form, HostsField
from console.pages.edit_forms import EditForm, Values
from console.pages.fields import (
    LinesField,
    MethodsField,
    PathsField,
    PermissionsField,
    SecretField,
    parsed,
    text,
    unparsed,
)
from sessions.egress.credential_fields import MAX_HOSTS
from sessions.egress.credentials import DEFAULT_USERNAME
from sessions.egress.kinds import KINDS, OPTIONS, SECRETS, kind_of
from sessions.egress.presets import Preset
from sessions.models import Credential

Kind = Credential.Kind

KIND_TITLES: dict[str, str] = {
    Kind.STATIC: "Static secret",
    Kind.OAUTH2: "OAuth 2",
    Kind.JWT: "JWT bearer",
    Kind.GITHUB_APP: "GitHub App",
    Kind.AWS: "AWS",
}


def _fields_of(kind: str) -> set[str]:
    return {*KINDS[kind].common, *KINDS[kind].options, *KINDS[kind].secrets}


class CredentialForm(Form):
    secret = SecretField(help_text="An API key, a token or a password.")
    token_url = text("https://login.example.com/oauth/token", label="Token URL")
    client_id = text(label="Client ID")
    client_auth = forms.ChoiceField(
        label="Client authentication",
        required=False,
        choices=[
            ("", "Automatic"),
            ("basic", "Secret in a Basic header"),
            ("body", "Secret in the body"),
            ("private_key_jwt", "JWT signed with a private key"),
        ],
    )
    client_secret = SecretField()
    refresh_token = SecretField(help_text="Without one, the client credentials grant is used.")
    issuer = text()
    app_id = text(label="App ID")
    installation_id = text(label="Installation ID", help_text="The number that ends the installation's URL.")
    private_key = SecretField(lines=True, help_text="In PEM, or a whole JSON key file.")
    key_id = text("Optional", label="Key ID")
    scope = text("Optional")
    subject = text("Optional", help_text="The user to act as.")
    audience = text("Optional")
    resource = text("Optional")
    api_url = text("Optional", label="API URL", help_text="Only for GitHub Enterprise.")
    repositories = LinesField("All of the installation's", help_text="One name per line.")
    permissions = PermissionsField("All of the installation's", help_text="One per line, as contents=read.")
    access_key_id = text(label="Access key ID")
    secret_access_key = SecretField()
    region = text("Optional")
    role_arn = text("Optional", label="Role ARN", help_text="A role to assume with this key.")
    external_id = text("Optional", label="External ID")
    allowed_secret_calls = LinesField(
        "None", help_text="Calls that may give the sandbox a real key, such as ecr:GetAuthorizationToken."
    )

    hosts = HostsField(
        example="api.example.com",
        required=False,
        help_text="One host or host:port per line. The secret is sent only to these, over TLS. "
        "With http:// it is sent unencrypted, which needs the operator's private rule for that host.",
    )
    methods = MethodsField()
    paths = PathsField()
    swap_in = forms.MultipleChoiceField(
        label="Replace the placeholder in",
        required=False,
        initial=["header"],
        choices=[("header", "Headers"), ("query", "The query"), ("path", "The path")],
        widget=forms.CheckboxSelectMultiple,
    )
    username = text(
        DEFAULT_USERNAME, label="Git user", help_text="The user name that git sends with the secret."
    )
    shared = forms.BooleanField(
        label="Share it with the tenant",
        required=False,
        help_text="Any member can then give it to a session.",
    )

    def __init__(self, data: Any, *, may_share: bool, kind: str | None = None, **options: Any) -> None:
        super().__init__(data, **options)
        for name in CredentialForm.base_fields:
            if (not any(name in _fields_of(each) for each in ([kind] if kind else KINDS))) or (
                name == "shared" and not may_share
            ):
                del self.fields[name]

    def __getitem__(self, name: str) -> forms.BoundField:
        field = super().__getitem__(name)
        if isinstance(field.field, HostsField | LinesField) and "rows" in field.field.widget.attrs:
            # A host below the edge of its box would get the secret unseen.
            field.field.widget.attrs["rows"] = min(len(str(field.value()).splitlines()), MAX_HOSTS) + 1
        return field

    def clean_username(self) -> str:
        return self.cleaned_data["username"] or DEFAULT_USERNAME

    def dropped_a_secret(self) -> bool:
        """Whether a secret was submitted, and is missing from the form as it is shown again."""
        return any(isinstance(field.field, SecretField) and field.data for field in self)


class _NamedForm(CredentialForm):
    name = text("my-api", required=True, help_text="Sessions request the credential by this name.")
    env = text("API_KEY", label="Variable", help_text="The environment variable that holds the placeholder.")


class NewCredentialForm(_NamedForm):
    kind = forms.ChoiceField(choices=KIND_TITLES, initial=Kind.STATIC, widget=forms.RadioSelect)

    def fields_by_kind(self) -> list[tuple[forms.BoundField, list[str]]]:
        """Each field below the choice of kind, with the kinds that have it."""
        names = [name for name in CredentialForm.base_fields if name in self.fields]
        return [(self[name], [kind for kind in KINDS if name in _fields_of(kind)]) for name in names]

    def arguments(self) -> Values:
        names = {"kind", *_fields_of(self.cleaned_data["kind"])}
        return parsed(
            self, {name: value for name, value in self.cleaned_data.items() if name in names and value}
        )


class PresetForm(_NamedForm):
    add_rules = forms.BooleanField(
        label="Add network rules for its hosts",
        required=False,
        initial=True,
        help_text="They apply to every session of the tenant. A host that has a rule already gets no other.",
    )

    def __init__(self, data: Any, preset: Preset, *, manages: bool) -> None:
        super().__init__(data, may_share=manages, kind=preset.kind)
        self.preset = preset
        self.initial = unparsed(self, {"name": preset.name} | preset.defaults)
        for name in ("env", "hosts"):
            self.fields[name].widget.attrs["placeholder"] = "Automatic"
        for name in set(self.fields) & {*OPTIONS, *SECRETS} - set(preset.asks):
            del self.fields[name]
        for name, hint in preset.hints.items():
            self.fields[name].help_text = hint
        if not manages:
            del self.fields["add_rules"]

    def asked(self) -> list[forms.BoundField]:
        names = ("name", *self.preset.asks, "add_rules", "shared")
        return [self[name] for name in names if name in self.fields]

    def prefilled(self) -> list[forms.BoundField]:
        names = ("env", "hosts", "methods", "paths", "swap_in", "username")
        return [self[name] for name in names if name in self.fields and name not in self.preset.asks]

    def has_prefilled_errors(self) -> bool:
        return any(field.errors for field in self.prefilled())

    def arguments(self) -> Values:
        # Clearing a preset's methods or paths lifts that limit. Any other empty field gets its default.
        kept = ("methods", "paths", "add_rules")
        return parsed(
            self, {name: value for name, value in self.cleaned_data.items() if value or name in kept}
        )


class ChangeCredentialForm(EditForm[Credential], CredentialForm):
    def __init__(self, data: Any, credential: Credential, *, may_share: bool) -> None:
        super().__init__(data, credential, may_share=may_share, kind=credential.kind)
        for field in self.fields.values():
            if isinstance(field, SecretField):
                field.widget.attrs["placeholder"] = "Unchanged"

    def stored(self) -> Values:
        names = [name for name in self.fields if name not in SECRETS]
        return unparsed(
            self,
            {
                name: self.instance.options.get(name, "") if name in OPTIONS else getattr(self.instance, name)
                for name in [*names, "version"]
            },
        )

    def destination_labels(self) -> list[str]:
        return [str(self[name].label) for name in kind_of(self.instance).destinations if name in self.fields]

    def _new_secrets(self) -> Values:
        return {name: value for name, value in self.typed().items() if name in SECRETS and value}

    def must_be_seen(self) -> tuple[str, ...]:
        # A secret must not go to a host that whoever typed it has not seen, or replace a newer one unnoticed.
        return (*kind_of(self.instance).destinations, "version") if self._new_secrets() else ()

    def describe(self, name: str, value: Any) -> str:
        return "rotated the credential" if name == "version" else super().describe(name, value)

    def changes(self) -> Values:
        return parsed(self, super().changes()) | self._new_secrets()


class ProbeForm(Form):
    host = text()
    path = text("/v1/me")
    header = text("Authorization", help_text="The header that takes the secret. Authorization gets “Bearer”.")

    def __init__(self, data: Any, credential: Credential) -> None:
        super().__init__(data)
        self.fields["host"].widget.attrs["placeholder"] = credential.hosts[0]
        if credential.swap_in != ["header"]:
            self.fields["path"].help_text = f"Write ${credential.env} where the secret goes in the URL."
