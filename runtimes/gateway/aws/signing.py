"""Signature Version 4, by botocore's signer. Pure functions of a request's head."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from hashlib import sha256
from urllib.parse import quote, unquote

from runtimes.protocol.leases import AwsKeys, Denied

Header = tuple[bytes, bytes]

PAYLOAD_HEADER = b"x-amz-content-sha256"
UNSIGNED = "UNSIGNED-PAYLOAD"

_SCOPE = r"[^/ ,]+/[0-9]{8}/([\w-]{1,64})/([\w.-]{1,64})/aws4_request"
_AUTHORIZATION = re.compile(rf"AWS4-HMAC-SHA256 +Credential={_SCOPE}, *SignedHeaders=([^ ,]+),.*", re.ASCII)
_REPLACED = {b"authorization", b"x-amz-date", b"x-amz-security-token"}
# Of a presigned URL, in versions 4 and 2. boto3 still makes the latter for S3's older regions.
_V4_PARAMETERS = (
    "Algorithm",
    "Credential",
    "Date",
    "Expires",
    "SignedHeaders",
    "Signature",
    "Security-Token",
)
_V2_PARAMETERS = ("AWSAccessKeyId", "Signature", "Expires")


@dataclass(frozen=True)
class Claim:
    """What the sandbox's own signature says. The signature itself proves nothing, and is not checked."""

    region: str
    service: str
    signed_headers: Collection[str]
    # Without the parameters of a presigned URL.
    target: str

    @property
    def for_s3(self) -> bool:
        return self.service in ("s3", "s3express", "s3-outposts", "s3-object-lambda")


@dataclass(frozen=True)
class Signed:
    target: bytes
    headers: list[Header]
    signature: bytes
    # Signs each chunk of the body in turn, and then its trailer.
    sign_next: Callable[[bytes, bool], bytes]


def value_of(headers: list[Header], name: bytes) -> str:
    return b",".join(value for each, value in headers if each.lower() == name).decode("latin-1")


def _parameters(target: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in target.partition("?")[2].split("&"))
    return {name: unquote(value) for name, _, value in pairs}


def key_id_of(target: str, headers: list[Header]) -> str | None:
    """The access key id that the request is signed with, in any version."""
    if authorization := value_of(headers, b"authorization"):
        found = re.match(r"AWS(?:4-\S+ +Credential=| )([^/: ]+)", authorization)
        return found[1] if found else None
    query = _parameters(target)
    return query.get("X-Amz-Credential", "").partition("/")[0] or query.get("AWSAccessKeyId")


def claim_of(target: str, headers: list[Header], default_region: str) -> Claim:
    query, authorization = _parameters(target), value_of(headers, b"authorization")
    if found := _AUTHORIZATION.fullmatch(authorization):
        return Claim(found[1], found[2], found[3].split(";"), target)
    if not authorization and (found := re.fullmatch(_SCOPE, query.get("X-Amz-Credential", ""), re.ASCII)):
        bare = _without(target, [f"X-Amz-{name}" for name in _V4_PARAMETERS])
        return Claim(found[1], found[2], query.get("X-Amz-SignedHeaders", "").split(";"), bare)
    if not authorization and query.keys() >= set(_V2_PARAMETERS):
        return Claim(default_region, "s3", (), _without(target, _V2_PARAMETERS))
    detail = "The gateway signs only Signature Version 4 (AWS4-HMAC-SHA256), not version 2 or 4A."
    raise Denied("aws_unsupported", detail, status=400)


def _without(target: str, names: Collection[str]) -> str:
    path, _, query = target.partition("?")
    kept = "&".join(pair for pair in query.split("&") if pair.partition("=")[0] not in names)
    return f"{path}?{kept}" if kept else path


def _encoded(claim: Claim) -> str:
    """SDKs send the spelling that servers sign. Other clients leave characters such as `(` and `/` bare."""
    path, _, query = claim.target.partition("?")
    pairs = (pair.replace("+", "%20").split("=", 1) for pair in query.split("&") if pair)
    query = "&".join("=".join(quote(part, safe="%") for part in pair) for pair in pairs)
    return (quote(path, safe="/%") if claim.for_s3 else path) + (f"?{query}" if query else "")


def sign(method: str, claim: Claim, headers: list[Header], payload_hash: str, keys: AwsKeys) -> Signed:
    """The signature always goes in a header: a URL would end up in the logs of a stranger's bucket."""
    # Imported late: it adds 0.1 s to every start.
    from botocore.auth import S3SigV4Auth, SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    target = _encoded(claim)
    kept = [(name, value) for name, value in headers if name.lower() not in _REPLACED]
    if claim.for_s3:
        kept = [header for header in kept if header[0].lower() != PAYLOAD_HEADER]
    request = AWSRequest(method, f"https://host{target}")
    # With Date among them, botocore would sign that and send no X-Amz-Date.
    signed = {"host", *claim.signed_headers} - {"date"}
    for name, value in kept:
        if (lower := name.decode().lower()) in signed or lower.startswith("x-amz-"):
            try:
                request.headers[lower] = value.decode()
            except UnicodeError:
                raise Denied("bad_request", f"The header {lower[:100]} is not UTF-8.", status=400) from None
    credentials = Credentials(keys.access_key_id, keys.secret_access_key, keys.session_token)
    signer = (S3SigV4Auth if claim.for_s3 else SigV4Auth)(credentials, claim.service, claim.region)
    signer.payload = lambda request: payload_hash
    signer.add_auth(request)
    added = _REPLACED | ({PAYLOAD_HEADER} if claim.for_s3 else set())
    fields = ((name.encode(), value.encode()) for name, value in request.headers.items())
    kept += [field for field in fields if field[0].lower() in added]
    previous = request.headers["Authorization"].rpartition("=")[2]

    def sign_next(data: bytes, is_trailer: bool) -> bytes:
        nonlocal previous
        kind = "AWS4-HMAC-SHA256-TRAILER" if is_trailer else "AWS4-HMAC-SHA256-PAYLOAD"
        lines = [kind, request.context["timestamp"], signer.credential_scope(request), previous]
        lines += [sha256(part).hexdigest() for part in ([data] if is_trailer else [b"", data])]
        previous = signer.signature("\n".join(lines), request)
        return previous.encode()

    return Signed(target.encode(), kept, previous.encode(), sign_next)


def form_headers(host: str, service: str, region: str, form: str, keys: AwsKeys) -> dict[str, str]:
    """The signed headers for a call of Stockade's own, which posts this form to the host's root."""
    headers = [(b"Host", host.encode()), (b"Content-Type", b"application/x-www-form-urlencoded")]
    claim = Claim(region, service, ["content-type"], "/")
    signed = sign("POST", claim, headers, sha256(form.encode()).hexdigest(), keys)
    return {name.decode(): value.decode() for name, value in signed.headers}
