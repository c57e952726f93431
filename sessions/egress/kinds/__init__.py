"""The kinds of credential. Other code calls `kind_of`, and never asks which kind it has."""

from sessions.egress.kinds.aws import Aws
from sessions.egress.kinds.base import Kind
from sessions.egress.kinds.github_app import GitHubApp
from sessions.egress.kinds.jwt import JwtBearer
from sessions.egress.kinds.oauth2 import OAuth2
from sessions.egress.kinds.static import Static
from sessions.models import Credential

KINDS: dict[str, Kind] = {
    Credential.Kind.STATIC: Static(),
    Credential.Kind.OAUTH2: OAuth2(),
    Credential.Kind.AWS: Aws(),
    Credential.Kind.GITHUB_APP: GitHubApp(),
    Credential.Kind.JWT: JwtBearer(),
}
# The names of every kind's secret fields, and of its public ones.
SECRETS = tuple(dict.fromkeys(name for kind in KINDS.values() for name in kind.secrets))
OPTIONS = tuple(dict.fromkeys(name for kind in KINDS.values() for name in kind.options))


def kind_of(credential: Credential) -> Kind:
    return KINDS[credential.kind]
