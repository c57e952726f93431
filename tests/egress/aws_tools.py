"""boto3 and the AWS CLI, unmodified, for a sandbox."""

import io
import tarfile
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from runtimes.images.apt_sources import host_sources
from runtimes.images.image_store import ImageStore
from runtimes.images.private_apt import PrivateApt
from tests.egress.aws_server import KEY, KEY_ID
from tests.stack import shared_store

BOTO3 = ("boto3", "botocore", "s3transfer", "jmespath", "python-dateutil", "six", "urllib3")
SERVICES = ("s3", "sts", "lambda", "ecr")


def add_aws_credential(client, authority, **fields):
    body = {"name": "aws", "kind": "aws", "hosts": [authority], "region": "us-east-1"}
    body |= {"access_key_id": KEY_ID, "secret_access_key": KEY}
    return client.ok("POST", f"/credentials?tenant={client.tenant}", **body | fields)


def put(session, name, content):
    sent = session.request("PUT", f"/files?path=/workspace/{name}", content=content)
    assert sent.is_success, sent.text


def put_boto3_in(session):
    """Into the workspace, with the models of a few services."""
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
        for file in (file for name in BOTO3 for file in metadata.files(name)):
            unused = file.parts[1:2] == ("data",) and len(file.parts) > 3 and file.parts[2] not in SERVICES
            if not unused and ".." not in file.parts and file.suffix != ".pyc":
                packed.write(file.locate(), file)
    put(session, "boto3.zip", archive.getvalue())
    session.sh("python -m zipfile -e boto3.zip .")


def put_cli_in(session):
    """Debian's, which is downloaded once."""
    image = ImageStore(shared_store()).current_default()
    archive = shared_store() / "test-tools" / f"awscli-{image.digest[-16:]}.tar"
    if not archive.exists():
        with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
            root, draft = Path(scratch, "root"), Path(scratch, "draft.tar")
            apt = PrivateApt(Path(scratch, "apt"), host_sources())
            apt.unpack_with_dependencies(["awscli"], root, installed=image.rootfs / "var/lib/dpkg/status")
            with tarfile.open(draft, "w") as tar:
                tar.add(root / "usr", "usr")
            draft.replace(archive)
    with archive.open("rb") as content:
        put(session, "cli.tar", content)
    session.sh("tar -xf cli.tar -C / --keep-directory-symlink --skip-old-files && rm cli.tar", user="root")


def run_cli(session, command):
    done = session.run(command)
    assert done["exit_code"] == 0, str(done)
