"""Turning the URLs of PostgreSQL, Redis, the bucket and the node into settings.

A URL may hold a password, so no error quotes one.
"""

import importlib.util
import os
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from django.core.exceptions import ImproperlyConfigured

from console.common import environment
from runtimes.base.layout import Layout
from runtimes.base.tools import INSTALL_SCALE, SetupError
from runtimes.protocol import tls

DATABASE, REDIS, STORAGE, NODE = (f"STOCKADE_{name}_URL" for name in ("DATABASE", "REDIS", "STORAGE", "NODE"))
POOL = "STOCKADE_NODE_POOL"
_EXAMPLES = {
    DATABASE: "postgresql://stockade:PASSWORD@db.example.com/stockade",
    REDIS: "redis://:PASSWORD@redis.example.com:6379/0",
    STORAGE: "s3://KEY:SECRET@bucket/prefix?endpoint=https://s3.example.com&region=eu-west-1",
    NODE: "tls://node.example.com:7443",
    POOL: "tls://nodes.example.com:7443",
}
REDIS_SECONDS = 2


def is_set(name: str) -> bool:
    return bool(os.environ.get(name, "").strip())


def _malformed(name: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"{name} must look like {_EXAMPLES[name]}, with any / ? # or @ in a password percent-encoded."
    )


def _url(name: str, schemes: tuple[str, ...], package: str | None = None) -> SplitResult | None:
    if not is_set(name):
        return None
    try:
        parts = urlsplit(os.environ[name].strip())
        parts.port  # noqa: B018  It raises for one that is no number.
    except ValueError:
        raise _malformed(name) from None
    if parts.scheme not in schemes or parts.fragment or "@" in parts.path:
        raise _malformed(name)
    if package and importlib.util.find_spec(package) is None:
        raise ImproperlyConfigured(f"{name} is set, and {package} is not installed. {INSTALL_SCALE}")
    return parts


def embedded_database(layout: Layout) -> dict[str, Any]:
    return {
        "ENGINE": "sessions.core.sqlite",
        "NAME": layout.database,
        "CONN_MAX_AGE": None,
        "OPTIONS": {
            # A deferred transaction that reads and then writes fails at once when another writer is ahead.
            "transaction_mode": "IMMEDIATE",
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON",
            "timeout": 30,
        },
    }


def database(layout: Layout) -> dict[str, Any]:
    if (url := _url(DATABASE, ("postgresql", "postgres"), "psycopg_pool")) is None:
        return embedded_database(layout)
    if not url.path.strip("/"):
        raise _malformed(DATABASE)
    pool = {"min_size": 1, "max_size": environment.number("STOCKADE_DATABASE_CONNECTIONS", 20, least=2)}
    # So that a statement to a server that has vanished fails, rather than waits for ever.
    timeouts = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 4}
    return {
        "ENGINE": "sessions.core.postgres",
        "NAME": unquote(url.path.strip("/")),
        "USER": unquote(url.username or ""),
        "PASSWORD": unquote(url.password or ""),
        "HOST": unquote(url.hostname or ""),
        "PORT": url.port or "",
        "DISABLE_SERVER_SIDE_CURSORS": True,
        "OPTIONS": {**timeouts, "tcp_user_timeout": 30_000, **dict(parse_qsl(url.query)), "pool": pool},
    }


def redis_url() -> str | None:
    if (url := _url(REDIS, ("redis", "rediss"), "channels_redis")) is None:
        return None
    if not url.hostname or not (url.path.strip("/") or "0").isdecimal():
        raise _malformed(REDIS)
    # Celery's own default is to accept any certificate.
    verified = {"ssl_cert_reqs": "required"} if url.scheme == "rediss" else {}
    query = "&".join(f"{name}={value}" for name, value in (verified | dict(parse_qsl(url.query))).items())
    return url._replace(query=query).geturl()


def channel_layers() -> dict[str, Any]:
    if (url := redis_url()) is None:
        return {}
    config = {"hosts": [{"address": url, "socket_connect_timeout": REDIS_SECONDS}], "prefix": "stockade"}
    # Not "default", which every websocket would join, and be cut off by whenever Redis is away.
    return {"revocations": {"BACKEND": "channels_redis.pubsub.RedisPubSubChannelLayer", "CONFIG": config}}


def blob_storage(layout: Layout) -> dict[str, Any]:
    if (url := _url(STORAGE, ("s3",), "boto3")) is None:
        return {"BACKEND": "sessions.content.blobs.LocalStorage", "OPTIONS": {"location": layout.blobs}}
    query, prefix = dict(parse_qsl(url.query)), unquote(url.path).strip("/")
    endpoint = query.get("endpoint", "https://")
    if (
        not url.hostname
        or url.port
        or set(query) - {"endpoint", "region"}
        or not endpoint.startswith(("http://", "https://"))
        or bool(url.username) != bool(url.password)
    ):
        raise _malformed(STORAGE)
    options = {
        "bucket": url.hostname,
        "prefix": f"{prefix}/" if prefix else "",
        "endpoint_url": query.get("endpoint"),
        "region_name": query.get("region"),
        # Without them, boto3 looks where it always does: in its variables, its files and the machine's role.
        "aws_access_key_id": unquote(url.username or "") or None,
        "aws_secret_access_key": unquote(url.password or "") or None,
    }
    return {"BACKEND": "sessions.content.bucket.BucketStorage", "OPTIONS": options}


def node_address(layout: Layout) -> Path | tls.Address | None:
    if os.environ.get(NODE, "").strip() == "none":
        _require_bucket(f"{NODE} is none")
        return None
    return _tls_address(NODE) or layout.node_socket


def node_pool() -> tls.Address | None:
    if is_set(POOL):
        _require_bucket(f"{POOL} is set")
    return _tls_address(POOL)


def _require_bucket(because: str) -> None:
    if not is_set(STORAGE):
        raise ImproperlyConfigured(f"{because}, and several nodes need a bucket. Set {STORAGE}.")


def _tls_address(name: str) -> tls.Address | None:
    if not is_set(name):
        return None
    if (place := tls.place_in(os.environ[name].strip())) is None:
        raise _malformed(name)
    try:
        return tls.Address(*place, tls.client_context())
    except SetupError as error:
        raise ImproperlyConfigured(str(error)) from None


def key_file(name: str, default: Path) -> Path:
    """With the node elsewhere there may be more machines, and a key made here would be this one's alone."""
    path = Path(os.environ.get(name) or default)
    if is_set(NODE) and not os.access(path, os.R_OK):
        raise ImproperlyConfigured(
            f"{NODE} is set, so every web and worker must share their keys, and {path} cannot be read. "
            f"Make them with `stockade keys`, and set {name}."
        )
    return path
