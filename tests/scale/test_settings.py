import os
import subprocess
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured

from console.common import services
from runtimes.base.layout import Layout
from tests.scale.spread import make_keys
from tests.stack import ROOT

READERS = {
    "DATABASE": services.database,
    "REDIS": lambda _: services.redis_url(),
    "STORAGE": services.blob_storage,
    "NODE": services.node_address,
}
ONLY_FOR_SCALE = {"boto3", "channels_redis", "lightkube", "psycopg", "psycopg_pool", "redis"}


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("DATABASE", "mysql://me:hunter2@db.example.com/stockade"),
        ("DATABASE", "postgresql://me:hunter2@db.example.com"),
        ("DATABASE", "postgresql://me:hunter2/x@db.example.com/stockade"),
        ("DATABASE", "postgresql://me:1#hunter2@db.example.com/stockade"),
        ("REDIS", "redis://:hunter2@redis.example.com/first"),
        ("STORAGE", "s3://key:hunter2@bucket?endpont=https://s3.example.com"),
        ("STORAGE", "s3://key:hunter2@s3.example.com:9000/bucket"),
        ("STORAGE", "https://key:hunter2@s3.example.com/bucket"),
        ("NODE", "tcp://node.example.com:7443"),
        ("NODE", "tls://me:hunter2@node.example.com"),
    ],
)
def test_a_bad_url_is_named_and_never_quoted(monkeypatch, tmp_path, name, url):
    monkeypatch.setenv(f"STOCKADE_{name}_URL", url)
    with pytest.raises(ImproperlyConfigured, match=f"STOCKADE_{name}_URL must look like") as refused:
        READERS[name](Layout(tmp_path, tmp_path))
    assert "hunter2" not in str(refused.value)


def test_redis_over_tls_is_verified_unless_told_otherwise(monkeypatch):
    monkeypatch.setenv("STOCKADE_REDIS_URL", "rediss://redis.example.com/1")
    assert services.redis_url() == "rediss://redis.example.com/1?ssl_cert_reqs=required"


def test_a_remote_node_needs_certificates_and_shared_keys(monkeypatch, tmp_path):
    monkeypatch.setenv("STOCKADE_NODE_URL", "tls://node.example.com")
    with pytest.raises(ImproperlyConfigured, match="only with mutual TLS"):
        services.node_address(Layout(tmp_path, tmp_path))
    with pytest.raises(ImproperlyConfigured, match="must share their keys"):
        services.key_file("STOCKADE_KEY_FILE", tmp_path / "credentials.key")


@pytest.mark.parametrize(("name", "value"), [("NODE_URL", "none"), ("NODE_POOL", "tls://pool.example.com")])
def test_several_nodes_need_a_bucket(monkeypatch, tmp_path, name, value):
    monkeypatch.setenv(f"STOCKADE_{name}", value)
    with pytest.raises(ImproperlyConfigured, match="need a bucket"):
        services.node_address(Layout(tmp_path, tmp_path)), services.node_pool()


def test_new_certificates_keep_the_installations_keys(tmp_path):
    (tmp_path / "secret.key").write_text("ours")
    keys = make_keys(tmp_path / "keys", "node.example.com", data=tmp_path)
    first = {path: path.read_bytes() for path in keys.glob("*/*")}
    make_keys(keys, "b.example.com", "--add")
    before = {path: path.read_bytes() for path in keys.rglob("*") if path.is_file()}
    assert first.items() < before.items()
    assert before[keys / "nodes/b.example.com/ca.crt"] == first[keys / "console/ca.crt"]
    make_keys(keys, "node.example.com")
    same = {str(path.relative_to(keys)) for path, content in before.items() if path.read_bytes() == content}
    assert same == {"console/secret.key", "console/credentials.key"}
    assert (keys / "console/secret.key").read_text() == "ours"
    assert {path.stat().st_mode & 0o777 for path in before} == {0o600}


def test_one_machine_neither_installs_nor_imports_what_only_several_need(tmp_path):
    """They cannot be imported here, as on a machine that lacks them."""
    program = f"""
import sys
sys.modules.update(dict.fromkeys({ONLY_FOR_SCALE}))
import console.server.asgi, console.worker.application, console.urls, console.cli.serve.node, console.cli.serve.up, console.cli.serve.worker
import console.cli.maintenance.backup, console.cli.maintenance.doctor, sessions.tasks
print([name for name in sys.modules if "kubernetes" in name or "postgres" in name])
"""
    env = {"PATH": os.environ["PATH"], "STOCKADE_DATA": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=env, text=True) == "[]\n"
    locked = {
        line.partition("==")[0].replace("-", "_")
        for line in (ROOT / "requirements/run.txt").read_text().splitlines()
    }
    assert "django" in locked - ONLY_FOR_SCALE == locked
