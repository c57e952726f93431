"""One AWS request on its way through the gateway: first `read`, which may wait, and then `sign`."""

import asyncio
import importlib
import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from html import escape
from weakref import WeakKeyDictionary

from runtimes.base import aws_hosts
from runtimes.gateway.aws import bodies, secret_calls, signing
from runtimes.gateway.aws.signing import Header, value_of
from runtimes.gateway.redaction import MIN_SECRET_BYTES, Pattern
from runtimes.gateway.route import SessionPolicy
from runtimes.protocol.leases import Denied, Secret

# IAM's longest policy, with every character escaped, fits.
MAX_FORM_BYTES = 512 * 1024

_SIGNED_CHUNKS = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
_STATED_PAYLOAD = re.compile(
    rf"[0-9a-f]{{64}}|{signing.UNSIGNED}|(STREAMING-UNSIGNED-PAYLOAD-TRAILER|{_SIGNED_CHUNKS}(-TRAILER)?)"
)
_ERROR = "<Error><Code>StockadeDenied</Code><Message>{}</Message></Error>"

_allowances: WeakKeyDictionary[SessionPolicy, bodies.Allowance] = WeakKeyDictionary()


@dataclass(frozen=True)
class Payload:
    # Its SHA-256, or the word that stands for that.
    hash: str
    body: AsyncIterator[bytes]
    # The body's text, if it may name an action.
    form: str = ""


@dataclass(frozen=True)
class SignedRequest:
    target: bytes
    headers: list[Header]
    body: AsyncIterator[bytes]
    # With it, the request could be sent again from elsewhere.
    signature: Pattern


def is_signed_for(secret: Secret, target: bytes, headers: list[Header]) -> bool:
    return signing.key_id_of(target.decode("latin-1"), headers) == secret.placeholder


async def read(
    method: bytes, target: bytes, headers: list[Header], body: AsyncIterator[bytes], policy: SessionPolicy
) -> Payload:
    """Holds the body only if its hash is not stated, or its action must be known."""
    claim = signing.claim_of(target.decode("latin-1"), headers, "")
    # On the event loop, the first import would stall every session.
    await asyncio.to_thread(importlib.import_module, "botocore.auth")
    stated = value_of(headers, signing.PAYLOAD_HEADER) or (signing.UNSIGNED if claim.for_s3 else "")
    if stated and not _STATED_PAYLOAD.fullmatch(stated):
        detail = "The gateway cannot sign this kind of payload, such as an event stream."
        raise Denied("aws_unsupported", detail, status=400)
    is_form = claim.service.lower() in secret_calls.FORM_SERVICES or (
        claim.for_s3 and method == b"POST" and (_has_form_type(headers) or claim.target == "/")
    )
    if stated and not is_form:
        return Payload(stated, body)
    limit, length = MAX_FORM_BYTES if is_form else bodies.MAX_HELD_BYTES, value_of(headers, b"content-length")
    if length.isdecimal() and int(length) > limit:
        raise bodies.too_large(limit)
    held = bodies.HeldBody(_allowances.setdefault(policy, bodies.Allowance()))
    try:
        digest = await held.fill(body, limit)
    except BaseException:
        held.close()
        raise
    return Payload(stated or digest, held.replay(), held.text() if is_form else "")


def _has_form_type(headers: list[Header]) -> bool:
    return "x-www-form-urlencoded" in value_of(headers, b"content-type").lower()


def sign(
    secret: Secret, host: str, method: bytes, target: bytes, headers: list[Header], payload: Payload
) -> SignedRequest:
    keys = secret.aws
    assert keys
    region = re.search(rf"[.-]({aws_hosts.REGION})\.amazonaws\.com$", host)
    claim = signing.claim_of(target.decode("latin-1"), headers, region[1] if region else keys.region)
    calls = secret_calls.found_in(
        claim.service, claim.target, value_of(headers, b"x-amz-target"), payload.form
    )
    if refused := sorted(calls.difference(keys.allowed_calls)):
        raise Denied(
            "aws_secret_call",
            f"{refused[0]} could give the sandbox a real key. "
            f"To allow that, add it to allowed_secret_calls of the credential {secret.name}.",
        )
    signed = signing.sign(method.decode(), claim, headers, payload.hash, keys)
    body = payload.body
    if payload.hash.startswith(_SIGNED_CHUNKS):
        body = bodies.with_chunks_signed(body, signed.sign_next, trailer=payload.hash != _SIGNED_CHUNKS)
    return SignedRequest(signed.target, signed.headers, body, Pattern(signed.signature, b"0" * 64))


def error_patterns(secret: Secret) -> list[Pattern]:
    """S3's errors repeat the key's id, and the token in hex. A file that holds the id is left whole."""
    keys = secret.aws
    assert keys
    token, shown = (keys.session_token or "").encode(), secret.placeholder.encode()
    swaps = {keys.access_key_id.encode(): shown, token.hex(" ").encode(): shown.hex(" ").encode()}
    return [Pattern(real, stand_in) for real, stand_in in swaps.items() if len(real) >= MIN_SECRET_BYTES]


def error_document(denial: Denied, target: bytes, headers: list[Header]) -> tuple[bytes, bytes] | None:
    """The denial as an SDK expects an error, or it would show the status and drop the cause."""
    try:
        claim = signing.claim_of(target.decode("latin-1"), headers, "")
    except Denied:
        return None
    xml = _ERROR.format(escape(f"Stockade: {denial}"))
    if claim.service == "ec2":
        xml = f"<Response><Errors>{xml}</Errors></Response>"
    elif _has_form_type(headers) or claim.service in ("route53", "cloudfront"):
        xml = f"<ErrorResponse>{xml}</ErrorResponse>"
    elif not claim.for_s3:
        fields = {"__type": "StockadeDenied", "message": f"Stockade: {denial}"}
        return b"application/json", json.dumps(fields).encode()
    return b"application/xml", xml.encode()
