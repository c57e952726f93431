"""Runs in a sandbox, with the store's URL as its argument. It is told of no key, proxy or certificate."""

import io
import os
import sys
import urllib.request

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import ClientError

URL, KEYS = sys.argv[1], sys.argv[2:]
MIB = 2**20


def client(service, **settings):
    return boto3.client(service, endpoint_url=URL, config=Config(retries={"max_attempts": 0}, **settings))


def read(key):
    return s3.get_object(Bucket="bucket", Key=key)["Body"].read()


s3 = client("s3")
for key in KEYS:
    s3.put_object(Bucket="bucket", Key=key, Body=key.encode(), Metadata={"note": "two  spaces"})
    assert read(key) == key.encode(), key
    assert [each["Key"] for each in s3.list_objects_v2(Bucket="bucket", Prefix=key)["Contents"]] == [key]

data = os.urandom(5 * MIB + 1)
s3.upload_fileobj(
    io.BytesIO(data), "bucket", "parts", Config=TransferConfig(5 * MIB, multipart_chunksize=5 * MIB)
)
assert read("parts") == data

for hashed in (True, False):
    older = client(
        "s3",
        signature_version="s3v4",
        request_checksum_calculation="when_required",
        s3={"payload_signing_enabled": hashed},
    )
    older.put_object(Bucket="bucket", Key="older", Body=io.BytesIO(b"%d" % hashed))
    assert read("older") == b"%d" % hashed

for signer in (s3, older):
    link = signer.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": KEYS[0]})
    assert urllib.request.urlopen(link).read() == KEYS[0].encode(), link

for call in (
    lambda: client("sts").get_session_token(),
    lambda: s3.create_session(Bucket="bucket"),
    lambda: client("ecr").get_authorization_token(),
):
    try:
        call()
    except ClientError as error:
        print(error)
