"""Reading a private key as people paste it. No message repeats any of it."""

import base64
import re

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from sessions.core.errors import Invalid
from sessions.egress.credential_fields import MAX_SECRET_BYTES

# Checking a longer key takes many seconds.
MIN_RSA_BITS, MAX_RSA_BITS = 2048, 8192
_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
_BLOCK = re.compile(r"-----BEGIN (?:RSA |EC )?PRIVATE KEY-----([^-]*)-----END")
_MISTAKES = {
    "ENCRYPTED": "The key has a passphrase. Remove it with `openssl pkey -in key.pem`.",
    "OPENSSH PRIVATE KEY": "This is an SSH key. Paste the key that the service gave you, in PEM.",
    "PRIVATE KEY-----": "The key is cut short or damaged. Paste all of it, with its BEGIN and END lines.",
    "PUBLIC KEY-----": "This is a public key. Paste the private one.",
    "CERTIFICATE-----": "This is a certificate. Paste its private key.",
    "": "It must be a private key in PEM, from -----BEGIN PRIVATE KEY----- to its END line.",
}


def private_key(field: str, text: str) -> str:
    """As PKCS #8. Text around the key is ignored, so a whole JSON key file will do."""
    if len(text.encode()) > MAX_SECRET_BYTES:
        raise Invalid(field, f"It may have at most {MAX_SECRET_BYTES} bytes.")
    block = _BLOCK.search(text)
    # JSON escapes line breaks, and may escape / and =. A one-line input drops them, or makes them spaces.
    body = re.sub(r"\\+[rn]|\s|\\+(?=/)", "", block[1] if block else "").replace("\\u003d", "=")
    try:
        der = base64.b64decode(body, validate=True)
        key = serialization.load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True)
        if isinstance(key, rsa.RSAPrivateKey):
            if not MIN_RSA_BITS <= key.key_size <= MAX_RSA_BITS:
                raise Invalid(field, f"An RSA key must have {MIN_RSA_BITS} to {MAX_RSA_BITS} bits.")
            serialization.load_der_private_key(der, None)
        elif not (isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES):
            raise Invalid(field, "It must be an RSA key, or an EC key on P-256, P-384 or P-521.")
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise Invalid(field, next(cause for sign, cause in _MISTAKES.items() if sign in text)) from None
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(pem, pkcs8, serialization.NoEncryption()).decode()


def algorithm_of(pem: str) -> str:
    """For a key that `private_key` returned."""
    key = serialization.load_pem_private_key(pem.encode(), None, unsafe_skip_rsa_key_validation=True)
    return _CURVES[key.curve.name] if isinstance(key, ec.EllipticCurvePrivateKey) else "RS256"


def header_for(pem: str, key_id: str | None) -> dict[str, str]:
    return {"alg": algorithm_of(pem)} | ({"kid": key_id} if key_id else {})
