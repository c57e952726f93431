"""The Docker engine's address and TLS settings."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from docker.context import ContextAPI
from docker.errors import DockerException
from docker.tls import TLSConfig

from runtimes.base.errors import Unsupported

DEFAULT_URL = "unix:///var/run/docker.sock"


@dataclass(frozen=True)
class Address:
    url: str
    # The folder of ca.pem, cert.pem and key.pem. With it the engine's certificate is always verified.
    certificates: Path | None = None

    @classmethod
    def from_environment(cls) -> "Address":
        prefix = "STOCKADE_" if os.environ.get("STOCKADE_DOCKER_HOST") else ""
        url, folder = (os.environ.get(f"{prefix}DOCKER_{name}") for name in ("HOST", "CERT_PATH"))
        if not url:
            url, folder = _of_current_context()
        elif not folder and os.environ.get(f"{prefix}DOCKER_TLS_VERIFY"):
            folder = "~/.docker"
        if not url.startswith(("unix://", "tcp://")):
            raise Unsupported(
                "The Docker engine's address must begin with unix:// or tcp://. "
                "For SSH, forward its socket with `ssh -L`, and set STOCKADE_DOCKER_HOST to the near end."
            )
        return cls(url, Path(folder).expanduser() if folder and url.startswith("tcp://") else None)

    @property
    def socket_path(self) -> str | None:
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else None

    @property
    def host_and_port(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or (2376 if self.certificates else 2375)

    def tls_config(self) -> TLSConfig | None:
        if not (folder := self.certificates):
            return None
        pair = (str(folder / "cert.pem"), str(folder / "key.pem"))
        return TLSConfig(client_cert=pair, ca_cert=str(folder / "ca.pem"), verify=True)

    def ssl_context(self) -> ssl.SSLContext | None:
        if not (folder := self.certificates):
            return None
        context = ssl.create_default_context(cafile=folder / "ca.pem")
        context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
        return context


def _of_current_context() -> tuple[str, str | None]:
    """Docker Desktop and rootless Docker are configured through a context."""
    try:
        context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT") or None)
    except (DockerException, OSError, ValueError) as error:
        raise Unsupported(f"Docker's current context cannot be read: {error}") from error
    if context is None:
        raise Unsupported("Docker's current context does not exist. Set STOCKADE_DOCKER_HOST.")
    if context.Name == "default" or not context.Host:
        return DEFAULT_URL, None
    tls = context.TLSConfig
    return context.Host, os.path.dirname(tls.ca_cert) if tls and tls.ca_cert else None
