"""Compressing and encrypting what goes into the bucket, under a key that is one state's alone."""

import os
from uuid import UUID

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from runtimes.protocol.errors import NodeError

NONCE_BYTES, FINGERPRINT_BYTES = 12, 8
# A drain waits for it, and higher levels save a tenth at twice the cost.
LEVEL = 1


def damaged(why: str) -> NodeError:
    return NodeError("state_damaged", f"The stored state is damaged: {why}.")


def _derive(key: bytes, purpose: bytes, length: int) -> bytes:
    return HKDF(SHA256(), length, salt=None, info=b"stockade-state 1 " + purpose).derive(key)


def fingerprint(key: bytes) -> bytes:
    """It tells a wrong key from damage."""
    return _derive(key, b"fingerprint", FINGERPRINT_BYTES)


class Cipher:
    """What is sealed under one `label` opens under no other. Threads may share it."""

    def __init__(self, key: bytes, state: UUID) -> None:
        self._aes = AESGCM(_derive(key, state.bytes, 32))

    def seal(self, plain: bytes, label: bytes) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, zstandard.compress(plain, LEVEL), label)

    def open(self, sealed: bytes, label: bytes, max_bytes: int) -> bytes:
        try:
            packed = self._aes.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], label)
            if not 0 <= zstandard.frame_content_size(packed) <= max_bytes:
                raise damaged("a part of it is too large")
            return zstandard.decompress(packed)
        except (InvalidTag, ValueError, zstandard.ZstdError):
            raise damaged("an object has been altered, swapped or cut short") from None
