"""The pure parts of signing for AWS. No name here is looked up or connected to."""

import asyncio
import random

import pytest
from botocore.loaders import Loader

from runtimes.base.hosts import Destination
from runtimes.gateway.aws import bodies, secret_calls, signing
from runtimes.protocol.leases import Denied, Secret

OWN = """s3 sts iam s3.eu-west-1 my.bucket.s3 bucket.s3.dualstack.us-east-1 bucket.s3-us-west-2
    bedrock-runtime.us-gov-west-1 api.ecr.eu-west-1 123456789012.ddb.us-east-1 ec2.us-east-1"""
RENTED = """ec2-192-0-2-1.compute-1 ec2-192-0-2-1.us-west-2.compute ec2-192-0-2-1.us-east-1 s3.us-east-1.elb
    name-1.elb.us-east-1 s3.execute-api.us-east-1 db.abc.us-east-1.rds search-a.us-east-1.es
    a.gr7.us-east-1.eks a-1.s3-object-lambda.us-east-1 bucket.s3-website-us-east-1 s3.amazonaws.com.a.b"""


def test_the_default_hosts_are_only_those_that_aws_itself_answers():
    secret = Secret("id", "aws", "placeholder", ["https://*.amazonaws.com:443"], "")

    def covered(names):
        return [
            name
            for name in names.split()
            if secret.is_for(Destination(f"{name}.amazonaws.com", 443), tls=True)
        ]

    assert (covered(OWN), covered(RENTED)) == (OWN.split(), [])
    assert not secret.is_for(Destination("s3.amazonaws.com", 443), tls=False)
    assert not secret.is_for(Destination("s3.amazonaws.com", 8443), tls=True)
    assert not secret.is_for(Destination("s3.amazonaws.com.example.com", 443), tls=True)


@pytest.mark.parametrize(
    ("service", "target", "amz_target", "form", "found"),
    [
        ("sts", "/", "", "Action=GetCallerIdentity&Version=1", None),
        ("sts", "/?Action=GetCallerIdentity", "", "%41ction=Assume%52ole", "sts:AssumeRole"),
        ("STS", "/?Action=ANewWay", "", "", "sts:ANewWay"),
        ("iam", "/", "", "Action=ListUsers&PathPrefix=CreateAccessKey", None),
        ("iam", "/", "", "Action=ListUsers;action=+createaccesskey", "iam:CreateAccessKey"),
        ("iam", "/?Action=ListUsers", "", "\x1f\x8b compressed", "iam:UnknownAction"),
        ("iam", "/", "", "", "iam:UnknownAction"),
        ("s3", "/", "", "Action=AssumeRole", "sts:AssumeRole"),
        ("s3express", "/?%73ession=", "", "", "s3:CreateSession"),
        ("s3", "/bucket/a%3Fsession?prefix=%26session", "", "", None),
        ("ecr", "/", "Registry_V1.GetAuthorizationToken", "", "ecr:GetAuthorizationToken"),
        ("gamelift", "/service/GameLift/operation/Create%42uild", "", "", "gamelift:CreateBuild"),
        ("codeartifact", "/v1/authorization-token?domain=a", "", "", "codeartifact:GetAuthorizationToken"),
    ],
)
def test_a_call_for_keys_is_found_however_it_is_spelt(service, target, amz_target, form, found):
    assert secret_calls.found_in(service, target, amz_target, form) == ({found} if found else set())


@pytest.mark.soak
def test_every_call_that_botocore_knows_to_return_a_key_is_refused():
    # The first takes a bearer token and no signature, and the second's field is always empty.
    exempt, missed, checked = {"awsssoportal", "GetBucketAccessKeys"}, [], 0
    for name in Loader().list_available_services("service-2"):
        model = Loader().load_service_model(name, "service-2")
        service = model["metadata"].get("signingName") or model["metadata"]["endpointPrefix"]
        for action, operation in model["operations"].items():
            shapes, fields = [operation["output"]["shape"]] if "output" in operation else [], set()
            for shape in map(model["shapes"].get, shapes):
                fields |= {field.lower() for field in shape.get("members", {})}
                inner = [*shape.get("members", {}).values(), shape.get("member"), shape.get("value")]
                shapes += {each["shape"] for each in inner if each} - set(shapes)
            if "secretaccesskey" in fields and not exempt & {service, action}:
                target = operation["http"]["requestUri"] + "?withSecret"
                form = f"Action={action}" if model["metadata"]["protocol"] == "query" else ""
                checked += 1
                missed += (
                    []
                    if secret_calls.found_in(service, target, action * (service != "s3"), form)
                    else [action]
                )
    assert (missed, checked > 20) == ([], True)


def test_other_versions_of_the_signature_are_refused_by_name():
    for header in (
        b"AWS4-ECDSA-P256-SHA256 Credential=key/20200101/s3/aws4_request, Signature=0",
        b"AWS key:0",
    ):
        assert signing.key_id_of("/", [(b"Authorization", header)]) == "key"
        with pytest.raises(Denied, match="only Signature Version 4"):
            signing.claim_of("/", [(b"Authorization", header)], "")


async def pieces_of(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]


def signed_again(body, size):
    async def collect():
        signed = bodies.with_chunks_signed(
            pieces_of(body, size), lambda data, _: b"%064d" % len(data), trailer=False
        )
        return b"".join([piece async for piece in signed])

    return asyncio.run(collect())


def test_signed_chunks_do_not_depend_on_how_the_body_arrives():
    rng, head = random.Random(1), b"%x;chunk-signature=%064d\r\n"
    for _ in range(50):
        chunks = [
            *(rng.choice([b"a", head % (1, 1)]) * rng.randint(1, 9) for _ in range(rng.randrange(4))),
            b"",
        ]
        body = b"".join(head % (len(chunk), 0) + chunk + b"\r\n" for chunk in chunks)
        expected = b"".join(head % (len(chunk), len(chunk)) + chunk + b"\r\n" for chunk in chunks)
        assert signed_again(body, rng.randint(1, 300)) == expected
        with pytest.raises(Denied, match="not in signed aws-chunked"):
            signed_again(body[: rng.randrange(len(body) - 2)], 50)
    with pytest.raises(Denied, match="at most 256 KiB"):
        signed_again(head % (2**40, 0), 50)


def test_held_bodies_share_an_allowance_and_give_it_back():
    allowance = bodies.Allowance(100)
    first, second = bodies.HeldBody(allowance), bodies.HeldBody(allowance)
    asyncio.run(first.fill(pieces_of(bytes(80), 10), 100))
    with pytest.raises(Denied, match="waiting to be signed"):
        asyncio.run(second.fill(pieces_of(bytes(30), 10), 100))
    second.close()
    with pytest.raises(Denied, match="must read this"):
        asyncio.run(second.fill(pieces_of(bytes(10), 10), 5))
    assert allowance.left == 20
    first.close()
    assert allowance.left == 100
