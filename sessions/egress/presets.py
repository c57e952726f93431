"""What common services need of a credential, and a harmless request that shows whether one works."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sessions.core.errors import Invalid
from sessions.models import Credential

Fields = dict[str, Any]

# With `**`, these would also match an API call that writes a file of that name.
GIT_FETCH_PATHS = {
    "github.com": ["/*/*/git-upload-pack"],
    "gitlab.com": ["/*/*/git-upload-pack", "/*/*/*/git-upload-pack"],
}
# Anyone can have a repository, a bucket or a project at these.
SHARED_HOSTS = (
    *(*GIT_FETCH_PATHS, "api.github.com", "uploads.github.com", "*.amazonaws.com"),
    *("storage.googleapis.com", "bigquery.googleapis.com", "aiplatform.googleapis.com"),
)
_READS_ONLY = "Its network rules allow only reading, unless you give the {} that sessions may write to."


@dataclass(frozen=True)
class Probe:
    host: str
    path: str
    method: str = "GET"
    # `{}` stands for the placeholder. By default, those of the credential's kind.
    headers: dict[str, str] | None = None
    # For a service that answers 200 to a wrong key: the field of its JSON reply that must be true.
    success_field: str = ""


@dataclass(frozen=True)
class Preset:
    name: str
    title: str
    advice: str
    # The credential's fields, unless the user gives others.
    defaults: Fields
    # The fields that the user is asked for.
    asks: tuple[str, ...] = ("secret",)
    # For those whose usual hint would mislead.
    hints: dict[str, str] = field(default_factory=dict)
    kind: str = Credential.Kind.STATIC
    # Without one, fetching a token is the test.
    probe: Probe | None = None
    # More defaults, from what the user gave.
    derive: Callable[[Fields], Fields] = lambda given: {}


def _from_google_key_file(given: Fields) -> Fields:
    with suppress(ValueError, RecursionError):
        match json.loads(given.get("private_key", "")):
            case {"type": "service_account", "client_email": str(issuer), "token_uri": str(token_url)}:
                return {"issuer": issuer, "token_url": token_url}
    raise Invalid("private_key", "Paste the whole JSON key file of a service account, from { to }.")


_ONE_REPOSITORY = {
    "paths": "One per line. For one repository: /acme/app.git/** for git, and /repos/acme/app/** for the API."
}
_ALL = (
    Preset(
        "anthropic",
        "Anthropic",
        "Create an API key in the Claude Console. Sessions can send messages and list models.",
        {
            "env": "ANTHROPIC_API_KEY",
            "hosts": ["api.anthropic.com"],
            "methods": ["GET", "POST"],
            "paths": ["/v1/messages/**", "/v1/models/**"],
        },
        probe=Probe(
            "api.anthropic.com", "/v1/models", headers={"X-Api-Key": "{}", "Anthropic-Version": "2023-06-01"}
        ),
    ),
    Preset(
        "openai",
        "OpenAI",
        "Create an API key. Sessions can get responses, completions and embeddings, and list models.",
        {
            "env": "OPENAI_API_KEY",
            "hosts": ["api.openai.com"],
            "methods": ["GET", "POST", "WEBSOCKET"],
            "paths": ["/v1/responses/**", "/v1/chat/completions/**", "/v1/embeddings", "/v1/models/**"],
        },
        probe=Probe("api.openai.com", "/v1/models"),
    ),
    Preset(
        "gemini",
        "Google Gemini",
        "Create an API key in Google AI Studio. Sessions can call and list models.",
        {
            "env": "GEMINI_API_KEY",
            "hosts": ["generativelanguage.googleapis.com"],
            "swap_in": ["header", "query"],
            "methods": ["GET", "POST"],
            "paths": ["/v1/models/**", "/v1beta/models/**", "/v1beta/openai/**"],
        },
        probe=Probe("generativelanguage.googleapis.com", "/v1beta/models", headers={"X-Goog-Api-Key": "{}"}),
    ),
    Preset(
        "google",
        "Google service account",
        f"Paste the account's whole JSON key file. {_READS_ONLY.format('paths')}",
        {
            "env": "CLOUDSDK_AUTH_ACCESS_TOKEN",
            "hosts": ["storage.googleapis.com", "bigquery.googleapis.com", "aiplatform.googleapis.com"],
            "scope": "https://www.googleapis.com/auth/cloud-platform",
        },
        asks=("private_key", "hosts", "paths", "scope", "subject"),
        hints={"private_key": "The whole JSON file.", "subject": "Only for domain-wide delegation."},
        kind=Credential.Kind.JWT,
        derive=_from_google_key_file,
    ),
    Preset(
        "github",
        "GitHub token",
        f"Create a fine-grained access token, for git and gh. {_READS_ONLY.format('paths')}",
        {"env": "GH_TOKEN", "hosts": ["github.com", "api.github.com", "uploads.github.com"]},
        asks=("secret", "paths"),
        hints=_ONE_REPOSITORY,
        probe=Probe("api.github.com", "/user"),
    ),
    Preset(
        "github-app",
        "GitHub App",
        f"Install the app, and generate a private key on its settings page. {_READS_ONLY.format('paths')}",
        {},
        asks=("app_id", "installation_id", "private_key", "api_url", "repositories", "permissions", "paths"),
        hints=_ONE_REPOSITORY,
        kind=Credential.Kind.GITHUB_APP,
    ),
    Preset(
        "gitlab",
        "GitLab",
        f"Create an access token, for git and glab. {_READS_ONLY.format('paths')}",
        {"env": "GITLAB_TOKEN", "hosts": ["gitlab.com"], "username": "oauth2"},
        asks=("secret", "hosts", "paths"),
        # Unlike /user, this answers a token of any scope.
        probe=Probe("gitlab.com", "/api/v4/personal_access_tokens/self"),
    ),
    Preset(
        "aws",
        "AWS",
        f"Create an access key in IAM. {_READS_ONLY.format('hosts')}",
        {"hosts": ["*.amazonaws.com"]},
        asks=("access_key_id", "secret_access_key", "region", "role_arn", "hosts"),
        kind=Credential.Kind.AWS,
        probe=Probe("sts.amazonaws.com", "/?Action=GetCallerIdentity&Version=2011-06-15"),
    ),
    Preset(
        "slack",
        "Slack",
        "Copy the bot token from your app's OAuth & Permissions page. Sessions can call the Web API.",
        {"env": "SLACK_BOT_TOKEN", "hosts": ["slack.com"], "methods": ["GET", "POST"], "paths": ["/api/*"]},
        probe=Probe("slack.com", "/api/auth.test", "POST", success_field="ok"),
    ),
    Preset(
        "stripe",
        "Stripe",
        "Create a restricted key. To pass the test, it must be able to read the balance.",
        {
            "env": "STRIPE_API_KEY",
            "hosts": ["api.stripe.com"],
            "methods": ["GET", "POST", "DELETE"],
            "paths": ["/v1/**", "/v2/**"],
        },
        probe=Probe("api.stripe.com", "/v1/balance"),
    ),
)
PRESETS = {preset.name: preset for preset in _ALL}


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise Invalid("preset", f"Choose one of {', '.join(PRESETS)}.")
    return PRESETS[name]
