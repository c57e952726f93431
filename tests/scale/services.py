"""PostgreSQL, Redis and an S3 server of the tests' own, on loopback."""

import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import boto3
import psycopg
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests import host_programs
from tests.client import eventually
from tests.stack import free_port

# It has each character that a URL must escape.
PASSWORD, IN_URL = "p@ss/w#rd?", "p%40ss%2Fw%23rd%3F"


class Service:
    stop_signal = signal.SIGKILL

    def __init__(self, host="127.0.0.1"):
        self.host, self.port = host, free_port()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="stockade-service-", dir="/var/tmp"))
        self._process = None
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    @property
    def pid(self):
        return self._process.pid

    def prepare(self):
        pass

    def answers(self):
        with suppress(OSError), socket.create_connection((self.host, self.port)):
            return True
        return False

    def start(self):
        command = ["setpriv", f"--pdeathsig={self.stop_signal.name[3:]}", *map(str, self.command())]
        with open(self.folder / "log", "a") as log:
            self._process = subprocess.Popen(
                command, env=host_programs.environment(), cwd=self.folder, stdout=log, stderr=log
            )
        eventually(lambda: self._process.poll() is not None or self.answers(), 90)
        assert self._process.poll() is None, (self.folder / "log").read_text()

    def send_signal(self, number):
        self._process.send_signal(number)

    def stop(self):
        if self._process:
            self._process.send_signal(self.stop_signal)
            self._process.wait()


class Postgres(Service):
    # The postmaster then ends its children too.
    stop_signal = signal.SIGQUIT
    # It refuses to run as root, and no other user can enter the store.
    _NOT_ROOT = ("unshare", "--map-user=1000", "--map-group=1000")

    def prepare(self):
        (self.folder / "password").write_text(PASSWORD)
        options = ["--username=stockade", "--pwfile=password", "--auth=password", "--no-sync", "-E", "UTF8"]
        command = [*self._NOT_ROOT, host_programs.find("initdb"), *options, "--no-locale", "data"]
        subprocess.run(
            command, env=host_programs.environment(), cwd=self.folder, check=True, capture_output=True
        )
        (self.folder / "data/pg_hba.conf").write_text("host all all all password\n")

    def command(self):
        options = ["-D", "data", "-h", self.host, "-p", self.port, "-k", "", "-N", 200]
        return [*self._NOT_ROOT, host_programs.find("postgres"), *options]

    def url(self, database):
        return f"postgresql://stockade:{IN_URL}@{self.host}:{self.port}/{database}"

    def answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
            return True
        return False

    def new_database(self):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')}")
        return self.url(name)


class Redis(Service):
    def command(self):
        options = ["--bind", self.host, "--port", self.port, "--save", "", "--requirepass", PASSWORD]
        return [host_programs.find("redis-server"), *options]

    @property
    def url(self):
        return f"redis://:{IN_URL}@{self.host}:{self.port}/0"


class ObjectStore(Service):
    """MinIO."""

    def prepare(self):
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://{self.host}:{self.port}",
            aws_access_key_id="key",
            aws_secret_access_key=PASSWORD,
            config=Config(
                retries={"max_attempts": 0}, proxies={}, request_checksum_calculation="when_required"
            ),
        )

    def command(self):
        settings = {"ROOT_USER": "key", "ROOT_PASSWORD": PASSWORD, "BROWSER": "off", "UPDATE": "off"}
        env = ["env", f"HOME={self.folder}", *(f"MINIO_{name}={value}" for name, value in settings.items())]
        return [*env, host_programs.find("minio"), "server", "--address", f"{self.host}:{self.port}", "data"]

    def answers(self):
        with suppress(BotoCoreError, ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="stockade")
            return self.client.put_object(Bucket="stockade", Key="ready", Body=b"x" * 4096)
        return False

    def url(self, prefix):
        return f"s3://key:{IN_URL}@stockade/{prefix}?endpoint=http://{self.host}:{self.port}"

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="stockade", Prefix=f"{prefix}/")
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]
