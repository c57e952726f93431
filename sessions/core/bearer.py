"""Secrets that work for whoever holds them: tokens, sign-in links and invitations."""

import hashlib
import secrets


def new_secret(prefix: str = "") -> str:
    return prefix + secrets.token_hex(24)


def digest(secret: str) -> str:
    """What is stored in a secret's place. With 192 random bits to guess, a fast hash is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
