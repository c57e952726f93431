"""A secret that is sent as it is."""

from typing import Any

from sessions.egress.credential_fields import header_value
from sessions.egress.kinds.base import Kind
from sessions.models import Credential


class Static(Kind):
    secrets = {"secret": header_value}

    def is_renewed(self, credential: Credential) -> bool:
        return False

    def lease_fields(self, credential: Credential, stored: dict[str, str]) -> dict[str, Any]:
        return {"value": stored["secret"]}
