"""A small S3, STS and JSON service. It checks signatures by the specification, and shares no code with botocore."""

import base64
import hashlib
import hmac
import re
import uuid
import zlib
from datetime import UTC, datetime, timedelta
from html import escape
from urllib.parse import parse_qsl, quote, unquote

from tests.servers import Handler, Server

KEY_ID, KEY = "AKIAREALKEYID0123456", "real/secret+key/0123456789abcdefghijklmn"
ROLE = "arn:aws:iam::123456789012:role/agent"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def signature(key, scope, lines):
    key = f"AWS4{key}".encode()
    for part in [*scope.split("/"), "\n".join(lines)]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def xml(root, **fields):
    inner = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{root}>{inner}</{root}>".encode()


class Refused(Exception):
    pass


class Aws(Handler):
    def answer(self):
        self.server.seen.append(self.headers)
        self.server.targets.append(self.path)
        self.key, _, query = self.path.partition("?")
        self.query, self.echo = dict(parse_qsl(query, keep_blank_values=True)), {}
        try:
            service, body = self.verified(self.body())
            getattr(self, f"serve_{service}")(body)
        except Refused as refusal:
            self.reply(403, xml("Error", Code=refusal, **self.echo))

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def verified(self, body):
        pattern = r"AWS4-HMAC-SHA256 Credential=([^/]+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        if not (found := re.fullmatch(pattern, self.headers["Authorization"] or "")):
            raise Refused("AccessDenied")
        self.key_id, scope, names, given = found.groups()
        self.echo = {"AWSAccessKeyId": self.key_id, "SignatureProvided": given}
        key, token, expiry = self.server.keys.get(self.key_id, (None, None, None))
        if not key or token != self.headers["X-Amz-Security-Token"]:
            raise Refused("InvalidAccessKeyId")
        if expiry and expiry < datetime.now(UTC):
            raise Refused("ExpiredToken")
        if {"host", *(name.lower() for name in self.headers if name.lower().startswith("x-amz-"))} - set(
            names.split(";")
        ):
            raise Refused("HeadersNotSigned")
        service, stated = scope.split("/")[2], self.headers["X-Amz-Content-SHA256"]
        canonical = "\n".join(
            [
                self.command,
                quote(unquote(self.key) if service == "s3" else self.key),
                "&".join(
                    f"{quote(name, '')}={quote(value, '')}" for name, value in sorted(self.query.items())
                ),
                *(f"{name}:{' '.join(self.headers[name].split())}" for name in names.split(";")),
                *("", names, stated if service == "s3" else sha256(body)),
            ]
        )
        self.echo |= {"CanonicalRequest": canonical, "CanonicalRequestBytes": canonical.encode().hex(" ")}

        def check(given, kind, *lines):
            if given != signature(
                key, scope, [f"AWS4-HMAC-SHA256{kind}", self.headers["X-Amz-Date"], scope, *lines]
            ):
                raise Refused("SignatureDoesNotMatch")

        check(given, "", sha256(canonical.encode()))
        if self.key.endswith("/echo"):
            raise Refused("SignatureDoesNotMatch")
        if stated and stated.startswith("STREAMING"):
            return service, self.decoded(body, stated, given, check)
        if stated not in (None, "UNSIGNED-PAYLOAD", sha256(body)):
            raise Refused("XAmzContentSHA256Mismatch")
        return service, body

    def decoded(self, body, stated, previous, check):
        data, size = b"", None
        while size != 0:
            head, _, body = body.partition(b"\r\n")
            length, _, given = head.decode().partition(";chunk-signature=")
            size = int(length, 16)
            if "HMAC" in stated:
                check(given, "-PAYLOAD", previous, sha256(b""), sha256(body[:size]))
            data, body, previous = data + body[:size], body[size and size + 2 :], given
        if stated.endswith("TRAILER"):
            checksum, *rest = body.split()
            if checksum != b"x-amz-checksum-crc32:" + base64.b64encode(zlib.crc32(data).to_bytes(4)):
                raise Refused("BadDigest")
            if "HMAC" in stated:
                check(rest[0].decode().partition(":")[2], "-TRAILER", previous, sha256(checksum + b"\n"))
        return data

    def serve_s3(self, body):
        objects, key = self.server.objects, unquote(self.key)
        if "uploads" in self.query:
            return self.reply(200, xml("InitiateMultipartUploadResult", UploadId="a+b/c="))
        if self.command == "POST":
            parts = sorted(name for name in objects if name.startswith(f"{key}#"))
            objects[key] = b"".join(map(objects.pop, parts))
            return self.reply(200, xml("CompleteMultipartUploadResult", Key=key))
        if self.command == "PUT":
            objects[key + (f"#{self.query['partNumber']}" if "partNumber" in self.query else "")] = body
            return self.reply(200, ETag='"1"')
        if "list-type" in self.query:
            names = [name.split("/", 2)[2] for name in objects]
            listed = (xml("Contents", Key=name) for name in names if name.startswith(self.query["prefix"]))
            return self.reply(200, b"<ListBucketResult>%s</ListBucketResult>" % b"".join(listed))
        return self.reply(200, objects[key], X_Echo=self.headers["Authorization"])

    def serve_sts(self, body):
        form = dict(parse_qsl(body.decode()))
        self.server.sts_calls.append(form)
        if form["Action"] == "GetCallerIdentity":
            result = xml("GetCallerIdentityResult", Account="123456789012")
        elif form.get("RoleArn", ROLE) != ROLE:
            raise Refused("AccessDenied")
        else:
            key_id, key, token = (
                f"ASIA{uuid.uuid4().hex[:16]}",
                uuid.uuid4().hex,
                f"to/ken+{uuid.uuid4().hex}==",
            )
            expiry = datetime.now(UTC) + timedelta(seconds=self.server.lifetime)
            self.server.keys[key_id] = key, token, expiry
            keys = xml(
                "Credentials",
                AccessKeyId=key_id,
                SecretAccessKey=key,
                SessionToken=token,
                Expiration=expiry.isoformat(),
            )
            result = b"<%sResult>%s</%sResult>" % (action := form["Action"].encode(), keys, action)
        self.reply(200, b'<Response xmlns="https://sts.example.com/doc/">%s</Response>' % result)

    def serve_lambda(self, body):
        self.reply(200, {"sha256": sha256(body), "path": self.key})


def aws_server(lifetime=3600):
    keys = {KEY_ID: (KEY, None, None)}
    return Server(Aws, "aws", keys=keys, objects={}, targets=[], sts_calls=[], lifetime=lifetime)
