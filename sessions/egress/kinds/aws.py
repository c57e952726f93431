"""An AWS access key."""

from typing import Any

from sessions.egress.credential_fields import header_value, optional
from sessions.egress.kinds.base import Kind
from sessions.models import Credential


class Aws(Kind):
    options = {
        "access_key_id": header_value,
        "role_arn": optional(header_value),
        "region": optional(header_value),
    }
    secrets = {"secret_access_key": header_value}
    required_options = ("access_key_id",)

    def defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"env": "AWS_ACCESS_KEY_ID"}

    def is_renewed(self, credential: Credential) -> bool:
        return False
