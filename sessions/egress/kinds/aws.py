"""An AWS access key, or a role that it assumes. The gateway signs with it: see runtimes.gateway.aws."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import urlencode
from xml.etree import ElementTree

from django.utils import timezone

from runtimes.base import aws_hosts
from runtimes.gateway.aws import signing
from runtimes.protocol.leases import AwsKeys
from sessions.core.errors import Invalid
from sessions.egress import credential_fields
from sessions.egress.credential_fields import header_value, matching, optional
from sessions.egress.kinds import tokens
from sessions.egress.kinds.base import Kind
from sessions.models import Credential

ENV = "AWS_ACCESS_KEY_ID"
DEFAULT_REGION = "us-east-1"
# The longest that every role allows.
ROLE_SECONDS = 3600
MAX_ALLOWED_CALLS = 50

# The same request will get the same answer.
_FINAL_CODES = ("AccessDenied", "InvalidClientTokenId", "SignatureDoesNotMatch", "ExpiredToken")
_OTHER_CODES = ("ValidationError", "RegionDisabledException", "Throttling", "InvalidParameterValue")
# Each element of STS's reply, and the name that it is stored under.
_ROLE_KEYS = {"AccessKeyId": "role_key_id", "SecretAccessKey": "role_key", "SessionToken": "access_token"}
_call = matching(r"[a-z0-9-]{1,64}:\w{1,64}", "Each must be a call, such as ecr:GetAuthorizationToken.")


def _hosts(field: str, entries: list[str]) -> list[str]:
    named = [entry for entry in entries if entry.strip() != aws_hosts.ALL]
    if len(named) == len(entries):
        return credential_fields.COMMON["hosts"](field, entries)
    return [aws_hosts.ALL, *(named and credential_fields.COMMON["hosts"](field, named))]


def _calls(field: str, calls: list[str]) -> list[str]:
    if len(calls) > MAX_ALLOWED_CALLS:
        raise Invalid(field, f"Name at most {MAX_ALLOWED_CALLS} calls.")
    return sorted({_call(field, call) for call in calls})


def _header_only(field: str, places: list[str]) -> list[str]:
    if set(places) != {"header"}:
        raise Invalid(field, "An AWS key signs requests, and is not swapped into them.")
    return ["header"]


class Aws(Kind):
    options = {
        "access_key_id": matching(r"[\w.@+=-]{1,128}", "It must be the key's ID, such as AKIA and 16 more."),
        "role_arn": optional(
            matching(r"arn:[!-~]{1,2044}", "It must be an ARN, such as arn:aws:iam::123456789012:role/agent.")
        ),
        "external_id": optional(matching(r"[\w+=,.@:/-]{2,1224}", "It must be the role's external ID.")),
        "region": optional(matching(r"[A-Za-z0-9-]{1,63}", "It must be a region, such as eu-west-1.")),
        "allowed_secret_calls": _calls,
    }
    secrets = {"secret_access_key": header_value}
    common = credential_fields.COMMON | {"hosts": _hosts, "swap_in": _header_only}
    required_options = ("access_key_id",)
    # Each of the last two could get more from the key than its owner meant to share.
    destinations = ("hosts", "role_arn", "allowed_secret_calls")

    def defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"env": ENV, "hosts": [aws_hosts.ALL]}

    def is_renewed(self, credential: Credential) -> bool:
        return "role_arn" in credential.options

    def variables(self, credential: Credential, placeholder: str) -> dict[str, str]:
        """With another `env` it is a second key, for a profile, and must not override the first's."""
        if credential.env != ENV:
            return {}
        region = credential.options.get("region")
        regions = {"AWS_REGION": region, "AWS_DEFAULT_REGION": region} if region else {}
        # SDKs would otherwise ask the metadata service for a region, and wait for each refusal.
        return {"AWS_SECRET_ACCESS_KEY": placeholder, "AWS_EC2_METADATA_DISABLED": "true", **regions}

    def probe_headers(self, credential: Credential, host: str) -> dict[str, str]:
        """The gateway signs again, and needs only the scope. A host outside AWS is taken for an S3 store."""
        service, region = "s3", credential.options.get("region", DEFAULT_REGION)
        if named := re.search(
            rf"([a-z0-9-]+)(?:\.dualstack)?(?:\.({aws_hosts.REGION}))?\.amazonaws\.com$", host
        ):
            service, region = named[1], named[2] or DEFAULT_REGION
        scope = f"20200101/{region}/{service}/aws4_request"
        return {"Authorization": f"AWS4-HMAC-SHA256 Credential={{}}/{scope}, SignedHeaders=host, Signature=0"}

    def lease_fields(self, credential: Credential, stored: dict[str, str]) -> dict[str, Any]:
        options = credential.options
        key_id, key, token = options["access_key_id"], stored["secret_access_key"], None
        if self.is_renewed(credential):
            key_id, key, token = (stored.get(name, "") for name in _ROLE_KEYS.values())
        keys = AwsKeys(
            key_id, key, token, options.get("region", DEFAULT_REGION), options.get("allowed_secret_calls", [])
        )
        return {"value": None if token == "" else "", "aws": keys}

    def request_token(self, credential: Credential, secrets: dict[str, str]) -> tokens.Token:
        options, host = credential.options, _sts_host(credential)
        form = {
            "Action": "AssumeRole",
            "Version": "2011-06-15",
            "RoleArn": options["role_arn"],
            "RoleSessionName": f"stockade-{credential.name}"[:64],
            "DurationSeconds": ROLE_SECONDS,
        } | ({"ExternalId": options["external_id"]} if "external_id" in options else {})
        keys = AwsKeys(options["access_key_id"], secrets["secret_access_key"])
        body = urlencode(form)
        headers = signing.form_headers(host, "sts", options.get("region", DEFAULT_REGION), body, keys)
        status, text = tokens.post(credential, f"https://{host}/", headers, body)
        reply = _elements(text)
        if status != 200 or not reply.keys() >= _ROLE_KEYS.keys():
            code = reply.get("Code")
            cause = f" with {code}" if code in _FINAL_CODES + _OTHER_CODES else ""
            raise tokens.RenewalFailed(
                f"STS at {host} answered {status}{cause}, and gave no keys. "
                "Check the access key, and that the role trusts it.",
                refused=code in _FINAL_CODES,
            )
        stored = {name: tokens.sendable(reply[element]) for element, name in _ROLE_KEYS.items()}
        return tokens.Token(_lifetime(reply.get("Expiration", "")), stored)


def _sts_host(credential: Credential) -> str:
    """A key for another store, such as MinIO or Ceph, must not be shown to AWS."""
    if named := [host for host in credential.hosts if host.startswith(("sts.", "sts-fips."))]:
        return named[0]
    region = credential.options.get("region", DEFAULT_REGION)
    for host in credential.hosts:
        if domain := re.search(r"\.(amazonaws\.com(\.cn)?)$", host):
            return f"sts.{region}.{domain[1]}"
    if (host := credential.hosts[0]).startswith("http://"):
        raise tokens.RenewalFailed("A role's keys are not fetched without TLS. Remove http://.", refused=True)
    return host


def _elements(text: bytes) -> dict[str, str]:
    # With a DTD, entities could make a short reply huge.
    with suppress(ElementTree.ParseError, ValueError):
        if "<!DOCTYPE" not in (xml := text.decode()) and "\0" not in xml:
            found = ElementTree.fromstring(xml).iter()
            return {each.tag.rpartition("}")[2]: each.text or "" for each in found}
    return {}


def _lifetime(expiration: str) -> float:
    with suppress(ValueError, TypeError, OverflowError):
        # A time in the past means that the clocks differ, and renewing without pause would not help.
        if (left := (datetime.fromisoformat(expiration) - timezone.now()).total_seconds()) > 0:
            return min(left, ROLE_SECONDS)
    return ROLE_SECONDS
