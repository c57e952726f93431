"""Credentials of kind `aws`, from real sandboxes."""

import base64
import json
import os
import shlex
import subprocess
import zlib
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

from runtimes.protocol.leases import AwsKeys
from sessions.egress.kinds import kind_of
from sessions.models import Credential
from tests import host_programs
from tests.client import Session, eventually
from tests.egress.aws_server import KEY, KEY_ID, ROLE, aws_server, sha256
from tests.egress.aws_tools import add_aws_credential, put, put_boto3_in, put_cli_in, run_cli
from tests.egress.support import denials
from tests.servers import CA
from tests.stack import free_port

KEYS = ["a b+c", "100%25 & ü/日本", "page?Action=edit&session", "~*(=,:@)"]
REFUSED = ["sts:GetSessionToken", "s3:CreateSession", "ecr:GetAuthorizationToken"]


def curl(service="s3", key_id="$AWS_ACCESS_KEY_ID"):
    """With a signature that is wrong, since the gateway makes its own."""
    scope = f"{key_id}/20200101/us-east-1/{service}/aws4_request"
    return (
        f'curl -sS -H "Authorization: AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature=0"'
    )


def put_signed_chunks(session, url, *, trailer):
    """As the SDKs for Java and .NET send a body. Returns the data."""
    data, wrong = os.urandom(150_000), b"0" * 64
    chunks = [data[:65536], data[65536:131072], data[131072:], b""]
    body = b"\r\n".join(b"%x;chunk-signature=%s\r\n%s" % (len(chunk), wrong, chunk) for chunk in chunks)
    fields = f"-H 'X-Amz-Decoded-Content-Length: {len(data)}' -H 'Content-Encoding: aws-chunked'"
    fields += f" -H 'X-Amz-Content-SHA256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD{'-TRAILER' * trailer}'"
    if trailer:
        checksum = base64.b64encode(zlib.crc32(data).to_bytes(4))
        body += b"x-amz-checksum-crc32:%s\r\nx-amz-trailer-signature:%s\r\n" % (checksum, wrong)
        fields += " -H 'X-Amz-Trailer: x-amz-checksum-crc32'"
    put(session, "chunks", body + b"\r\n")
    assert session.sh(f"{curl()} {fields} -T chunks {url}/bucket/chunks") == ""
    return data


def run_boto3(session, url, keys):
    put_boto3_in(session)
    put(session, "use.py", Path(__file__).with_name("aws_with_boto3.py").read_bytes())
    errors = session.sh(f"python use.py {url} {shlex.join(keys)}").splitlines()
    for call, error in zip(REFUSED, errors, strict=True):
        assert f"Stockade: {call} could give the sandbox a real key" in error


@pytest.fixture
def aws(stack, owner):
    with aws_server() as server:
        stack.allow(owner.tenant, server)
        yield server


def test_requests_are_signed_again_and_the_key_stays_outside(stack, owner, aws):
    add_aws_credential(owner, aws.authority)
    session = owner.session(credentials=["aws"])
    run_boto3(session, aws.url, [*KEYS, "doubled//slashes/../"])
    forms = {headers["X-Amz-Content-SHA256"] for headers in aws.seen}
    assert forms > {"STREAMING-UNSIGNED-PAYLOAD-TRAILER", "UNSIGNED-PAYLOAD", sha256(b"1")}
    assert "100-continue" in {headers["Expect"] for headers in aws.seen}
    assert aws.sts_calls == []
    assert not [target for target in aws.targets if "Signature" in target]
    for trailer in (False, True):
        assert put_signed_chunks(session, aws.url, trailer=trailer) == aws.objects["/bucket/chunks"]

    put(session, "event", event := os.urandom(300_000))
    invoke = f"{curl('lambda')} -H 'Expect: 100-continue' {aws.url}/functions/arn%3Aa --data-binary @event"
    for framing in ("", "-H 'Transfer-Encoding: chunked'"):
        assert json.loads(session.sh(f"{invoke} {framing}"))["sha256"] == sha256(event)
    for upload in (invoke, f"{curl()} -H 'Expect: 100-continue' -T event {aws.url}/bucket/asked"):
        assert session.sh(f"{upload} -i").splitlines()[2] == "HTTP/1.1 100 Continue"
    assert "may have 81920 KiB" in session.sh(f"{invoke} -H 'Content-Length: 90000000'")
    assert "123456789012" in session.sh(f"{curl('sts')} {aws.url} -d Action=GetCallerIdentity")

    # The placeholder is never swapped for the key, and only this session's own gets a signature.
    aws.objects["/bucket/log"] = f"{KEY_ID} {KEY}".encode()
    placeholder = session.sh("echo -n $AWS_ACCESS_KEY_ID")
    assert (
        session.sh(f"{curl()} -H 'X-Amz-Meta-A: {placeholder}' {aws.url}/bucket/log")
        == f"{KEY_ID} {placeholder}"
    )
    assert aws.seen[-1]["X-Amz-Meta-A"] == placeholder
    other = curl(key_id="stockade_other")
    assert "InvalidAccessKeyId" in session.sh(f"{other} -H 'X-A: {placeholder}' {aws.url}/bucket/log")
    assert aws.seen[-1]["X-A"] == placeholder
    assert KEY not in session.sh("env") + stack.log

    owner.ok("PATCH", "/credentials/aws", secret_access_key="a-wrong-secret-key")
    assert "SignatureDoesNotMatch" in session.sh(f"{curl()} {aws.url}/bucket/log")
    allowed = {"allowed_secret_calls": ["sts:GetSessionToken"]}
    assert owner.request("PATCH", "/credentials/aws", json=allowed).status_code == 422
    owner.ok("PATCH", "/credentials/aws", secret_access_key=KEY, **allowed)
    assert "<SessionToken>" in session.sh(f"{curl('sts')} {aws.url} -d Action=GetSessionToken")
    owner.ok("PATCH", "/credentials/aws", methods=["GET"])
    assert "403" in session.sh(f"{curl()} -i -T event {aws.url}/bucket/event").splitlines()[2]
    assert "/bucket/event" not in aws.objects

    owner.ok("DELETE", "/credentials/aws")
    assert "InvalidAccessKeyId" in session.sh(f"{curl()} {aws.url}/bucket/log")
    eventually(lambda: (aws.host, "aws_secret_call") in denials(owner))


def test_a_role_is_assumed_and_renewed_and_its_keys_are_not_echoed(stack, owner, aws):
    created = add_aws_credential(owner, aws.authority, role_arn=f"{ROLE}-other", external_id="ours")
    assert "403 with AccessDenied" in created["renewal_error"]
    aws.lifetime = 2
    changed = owner.ok("PATCH", "/credentials/aws", role_arn=ROLE, secret_access_key=KEY)
    assert changed["renewal_error"] is None
    assert aws.sts_calls[-1]["ExternalId"] == "ours"
    aws.lifetime = 3600
    session = owner.session(credentials=["aws"])
    eventually(lambda: len(aws.keys) == 3)
    key_id, (key, token, _) = list(aws.keys.items())[-1]

    def echoed_with_the_new_keys():
        echo = session.sh(f"{curl()} -i {aws.url}/bucket/echo")
        return key_id in aws.seen[-1]["Authorization"] and echo

    echo = eventually(echoed_with_the_new_keys)
    assert "CanonicalRequestBytes" in echo
    signature = aws.seen[-1]["Authorization"].rpartition("=")[2]
    assert [real for real in (key_id, token, token.encode().hex(" "), signature) if real in echo] == []
    assert (
        session.sh(f"echo -n 1 >one; {curl()} -T one {aws.url}/bucket/one; {curl()} {aws.url}/bucket/one")
        == "1"
    )
    assert [real for real in (key, token) if real in stack.log] == []
    eventually(lambda: "credential_used" in {each["kind"] for each in owner.ok("GET", "/events")["items"]})


def test_with_a_role_the_node_gets_only_the_temporary_keys():
    credential = Credential(kind="aws", options={"access_key_id": KEY_ID, "role_arn": ROLE})
    stored = {"secret_access_key": KEY}
    assert kind_of(credential).lease_fields(credential, stored)["value"] is None
    stored |= {"role_key_id": "id", "role_key": "key", "access_token": "token"}
    assert kind_of(credential).lease_fields(credential, stored) == {
        "value": "",
        "aws": AwsKeys("id", "key", "token", "us-east-1"),
    }


@pytest.mark.parametrize(
    ("field", "value"),
    [("hosts", ["*.example.com"]), ("role_arn", "agent"), ("region", "a.b/c"), ("swap_in", ["query"])],
)
def test_a_bad_field_is_named(owner, field, value):
    body = {"name": "aws", "kind": "aws", "access_key_id": KEY_ID, "secret_access_key": KEY, field: value}
    refused = owner.request("POST", "/credentials", json=body)
    assert (refused.status_code, field in refused.text) == (422, True)


def test_only_an_aws_key_may_have_the_wildcard(owner):
    assert add_aws_credential(owner, "", hosts=None)["hosts"] == ["*.amazonaws.com"]
    body = {"name": "key", "env": "KEY", "secret": KEY, "hosts": ["*.amazonaws.com"]}
    assert "no wildcard" in owner.request("POST", "/credentials", json=body).text


@pytest.fixture
def minio(stack, owner, tmp_path):
    """Its check for updates is off, so it calls nobody."""
    issued, port = CA.issue_cert("minio.example.com", "127.0.0.1"), free_port()
    issued.cert_chain_pems[0].write_to_path(tmp_path / "public.crt")
    issued.private_key_pem.write_to_path(tmp_path / "private.key")
    CA.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    env = {
        "MINIO_ROOT_USER": KEY_ID,
        "MINIO_ROOT_PASSWORD": KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    options = [f"--address=127.0.0.1:{port}", f"--certs-dir={tmp_path}", "--quiet", tmp_path / "data"]
    with subprocess.Popen(
        [host_programs.find("minio"), "server", *options], env=env | {"HOME": tmp_path}
    ) as server:
        try:
            keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": KEY, "region_name": "us-east-1"}
            patient = Config(proxies={}, retries={"max_attempts": 8})
            direct = boto3.client(
                "s3", endpoint_url=f"https://127.0.0.1:{port}", verify=str(ca), config=patient, **keys
            )
            direct.create_bucket(Bucket="bucket")
            rule = {"host": "minio.example.com", "port": port, "private": True}
            stack.operator.ok("POST", f"/egress-rules?tenant={owner.tenant}", **rule)
            yield f"minio.example.com:{port}", direct
        finally:
            server.kill()


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize("role", [None, ROLE])
def test_boto3_and_the_cli_work_with_minio(owner, minio, role):
    authority, direct = minio
    url = f"https://{authority}"
    assert add_aws_credential(owner, authority, role_arn=role)["renewal_error"] is None
    session = owner.session(credentials=["aws"])
    run_boto3(session, url, KEYS)
    for trailer in (False, True):
        sent = put_signed_chunks(session, url, trailer=trailer)
        assert direct.get_object(Bucket="bucket", Key="chunks")["Body"].read() == sent

    fork = Session(owner, session.ok("POST", "/forks")["items"][0]["id"])
    assert fork.sh(f"{curl()} {url}/bucket/older") == "0"

    put_cli_in(session)
    cli = f"aws --endpoint-url {url} s3"
    run_cli(session, f"mkdir out; head -c 20M /dev/urandom >'out/big ü+%'; {cli} sync out s3://bucket/out")
    run_cli(session, f"cat out/* | {cli} cp - s3://bucket/piped; {cli} cp s3://bucket/piped - | cmp - out/*")
    run_cli(session, f"{cli} sync s3://bucket/out back; diff -r out back")
    run_cli(session, f'curl -sSf "$({cli} presign s3://bucket/piped)" | cmp - out/*')
    run_cli(session, f"{cli} rm --recursive s3://bucket/out")
    assert direct.list_objects_v2(Bucket="bucket", Prefix="out")["KeyCount"] == 0

    changed = owner.ok("PATCH", "/credentials/aws", secret_access_key="a-wrong-secret-key")
    if role:
        assert "403 with AccessDenied" in changed["renewal_error"]
    else:
        assert "SignatureDoesNotMatch" in session.run(f"{cli} ls")["stderr"]
