"""What a server could echo of one session's credentials: their values, and what was lately sent of them."""

from runtimes.gateway.redaction import MIN_SECRET_BYTES, Pattern
from runtimes.protocol.leases import Secret

# Each costs one more pass over every response.
VALUES_PER_CREDENTIAL = 4


def _key(secret: Secret) -> tuple[str, ...]:
    """With the origins, or a credential's new host could probe for the secret that it had before."""
    return (secret.id, secret.placeholder, *secret.origins)


class KnownSecrets:
    """A debug page shows earlier requests too, and a token still works for a while after its renewal."""

    def __init__(self) -> None:
        self._recent: dict[tuple[str, ...], dict[bytes, Pattern]] = {}

    def remember(self, secret: Secret, value: bytes, replacement: bytes) -> Pattern:
        recent = self._recent.setdefault(_key(secret), {})
        recent[value] = recent.pop(value) if value in recent else Pattern(value, replacement)
        if len(recent) > VALUES_PER_CREDENTIAL:
            del recent[next(iter(recent))]
        return recent[value]

    def patterns(self, secrets: list[Secret]) -> list[Pattern]:
        for secret in secrets:
            aws = secret.aws
            for text in (aws.secret_access_key, aws.session_token) if aws else (secret.value,):
                if len(value := (text or "").encode()) >= MIN_SECRET_BYTES:
                    self.remember(secret, value, secret.placeholder.encode())
        return [pattern for secret in secrets for pattern in self._recent.get(_key(secret), {}).values()]

    def keep_only(self, secrets: list[Secret]) -> None:
        self._recent = {key: self._recent[key] for key in map(_key, secrets) if key in self._recent}
