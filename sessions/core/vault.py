"""Encrypting credentials at rest.

The key file has one Fernet key on each line, newest first. Hold `locks.VAULT` before reading a row that is
to be opened, or a rotation could drop its key between the reading of the row and the reading of the file.
"""

import fcntl
import json
import os
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings
from django.db import transaction

from runtimes.base.durable import sync_path
from sessions.core import audit, locks
from sessions.core.actors import Actor
from sessions.core.errors import Conflict
from sessions.models import (
    BucketKey,
    Credential,
    EgressRule,
    GatewayAuthority,
    Identity,
    SecondFactor,
    Webhook,
)

FORMAT = "v1:"

Sealed = BucketKey | Credential | EgressRule | GatewayAuthority | Identity | SecondFactor | Webhook
# Every model with a `sealed` column, and what it is called. Rotation loses one that is left out.
_KINDS: dict[type[Sealed], str] = {
    BucketKey: "bucket key",
    Credential: "credential",
    EgressRule: "rule",
    GatewayAuthority: "gateway CA",
    Identity: "refresh token",
    SecondFactor: "second factor",
    Webhook: "webhook",
}


class Unreadable(Conflict):
    def __init__(self, credential: Sealed) -> None:
        kind = _KINDS.get(type(credential), "credential")
        detail = f"The {kind} {credential} cannot be decrypted. Restore the key, or enter it again."
        super().__init__("credential_unreadable", detail)


def _keys() -> list[bytes]:
    path: Path = settings.CREDENTIAL_KEY_FILE
    return path.read_bytes().split() if path.exists() else []


def _private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def _make_first_key() -> None:
    path: Path = settings.CREDENTIAL_KEY_FILE
    with open(path, "ab", buffering=0, opener=_private) as file:
        # Or two first secrets would each be sealed under a key of their own.
        fcntl.flock(file, fcntl.LOCK_EX)
        if not _keys():
            file.write(Fernet.generate_key() + b"\n")
        sync_path(path)
        sync_path(path.parent)


def _store(keys: list[bytes]) -> None:
    path: Path = settings.CREDENTIAL_KEY_FILE
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "wb", opener=_private) as file:
        file.write(b"".join(key + b"\n" for key in keys))
    sync_path(draft)
    draft.replace(path)
    sync_path(path.parent)


def seal(credential: Sealed, secrets: dict[str, str]) -> str:
    """For the transaction that stores the result."""
    locks.hold(locks.VAULT)
    if not _keys():
        _make_first_key()
    # With its id, so that a row that is given another's value fails to open.
    plain = json.dumps({"id": credential.id.hex, "secrets": secrets})
    return FORMAT + Fernet(_keys()[0]).encrypt(plain.encode()).decode()


def unseal(credential: Sealed) -> dict[str, str]:
    try:
        plain = json.loads(MultiFernet(map(Fernet, _keys())).decrypt(credential.sealed.removeprefix(FORMAT)))
    except (InvalidToken, ValueError):
        raise Unreadable(credential) from None
    if plain["id"] != credential.id.hex:
        raise Unreadable(credential)
    return dict(plain["secrets"])


@transaction.atomic
def reseal(*, actor: Actor, new_key: bytes | None = None) -> int:
    """Encrypt every credential under the first key, and return how many there are."""
    locks.hold(locks.EVERYTHING)
    rows = [row for model in _KINDS for row in model.objects.exclude(sealed="")]
    opened = [(row, unseal(row)) for row in rows]
    if new_key:
        _store([new_key, *_keys()])
    for row, secrets in opened:
        type(row).objects.filter(pk=row.pk).update(sealed=seal(row, secrets))
    audit.record("key_rotated", None, actor=actor, credentials=len(opened))
    return len(opened)


def rotate_key(*, actor: Actor) -> int:
    """Encrypt every credential under a new key, and return how many there are. Safe to interrupt."""
    count = reseal(actor=actor, new_key=(new_key := Fernet.generate_key()))
    with transaction.atomic():
        locks.hold(locks.EVERYTHING)
        # Another rotation may have put a newer key in front, and not have finished with it.
        if new_key in (keys := _keys()):
            _store(keys[: keys.index(new_key) + 1])
    return count
