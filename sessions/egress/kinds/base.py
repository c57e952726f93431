"""What each kind of credential defines."""

from typing import Any, ClassVar

from sessions.core.errors import Invalid
from sessions.egress import credential_fields
from sessions.egress.credential_fields import Check
from sessions.egress.kinds.tokens import Token
from sessions.models import Credential


class Kind:
    # Its public fields, which are kept in `Credential.options`, and its secret ones, which are sealed.
    options: ClassVar[dict[str, Check]] = {}
    secrets: ClassVar[dict[str, Check]] = {}
    # The checks of the columns that every kind has.
    common: ClassVar[dict[str, Check]] = credential_fields.COMMON
    required_options: ClassVar[tuple[str, ...]] = ()
    # The fields that say where a secret goes. Changing one drops the stored secrets.
    destinations: ClassVar[tuple[str, ...]] = ("hosts",)

    def defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        """The `env` and `hosts` of a credential that names none."""
        return {}

    def require_secrets(self, options: dict[str, Any], secrets: dict[str, str], because: str = "") -> None:
        for name in self.secrets:
            if name not in secrets:
                raise Invalid(name, f"It is required{because}.")

    def is_renewed(self, credential: Credential) -> bool:
        """Whether requests carry a token from `request_token`, rather than a stored secret."""
        return True

    def request_token(self, credential: Credential, secrets: dict[str, str]) -> Token:
        """Raises RenewalFailed. It may make two requests, and holds no transaction."""
        raise NotImplementedError

    def variables(self, credential: Credential, placeholder: str) -> dict[str, str]:
        """What programs get beside the placeholder in `env`."""
        return {}

    def probe_headers(self, credential: Credential, host: str) -> dict[str, str]:
        """How a test's request carries the placeholder, for which `{}` stands."""
        return {"Authorization": "Bearer {}"}

    def lease_fields(self, credential: Credential, stored: dict[str, str]) -> dict[str, Any]:
        """Fields of the lease's `Secret`: only what goes into requests. `stored` has the token's too."""
        return {"value": stored.get("access_token")}
