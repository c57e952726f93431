"""The STOCKADE_KUBERNETES_* settings."""

import ipaddress
import os
import re
from dataclasses import dataclass

from runtimes.base.tools import SetupError
from runtimes.drivers import DRIVERS, KUBERNETES_NAME
from runtimes.protocol.tls import host_and_port

CANARY_PORT = 7444
_REPOSITORY = re.compile(r"(http://)?([a-z0-9.-]+(?::\d+)?(?:/[a-z0-9][a-z0-9._-]*)+)")


def _name(setting: str, default: str = "") -> str:
    text = os.environ.get(f"STOCKADE_KUBERNETES_{setting}", "").strip() or default
    if text and not KUBERNETES_NAME.fullmatch(text):
        raise SetupError(
            f"STOCKADE_KUBERNETES_{setting} must be the name of a Kubernetes object, not {text!r}."
        )
    return text


def _canary() -> tuple[str, int]:
    host, port = host_and_port("STOCKADE_KUBERNETES_CANARY", CANARY_PORT) or ("", 0)
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if address is None or address.is_loopback or address.is_unspecified:
        raise SetupError(
            "STOCKADE_KUBERNETES_CANARY must be an IP address of the node's own machine or Pod, which other "
            f"Pods could reach if no policy stopped them, such as 192.0.2.1:{CANARY_PORT}."
        )
    return host, port


@dataclass(frozen=True)
class Settings:
    namespace: str
    runtime_class: str
    storage_class: str
    pull_secret: str
    repository: str
    plain_http: bool
    canary: tuple[str, int]

    @classmethod
    def from_environment(cls) -> "Settings":
        found = _REPOSITORY.fullmatch(os.environ.get("STOCKADE_KUBERNETES_REPOSITORY", "").strip())
        if not found:
            raise SetupError(
                "STOCKADE_KUBERNETES_REPOSITORY must name where the node may push images for the cluster to "
                "pull, such as registry.example.com/stockade/sandboxes."
            )
        gpus = DRIVERS["kubernetes"].options["gpu_resource"]
        if objection := gpus.objection(gpus.choices[0]):
            raise SetupError(f"STOCKADE_KUBERNETES_GPU_RESOURCE cannot be {gpus.choices[0]!r}. {objection}")
        return cls(
            namespace=_name("NAMESPACE", "stockade-sandboxes"),
            runtime_class=_name("RUNTIME_CLASS", DRIVERS["kubernetes"].options["runtime_class"].choices[0]),
            storage_class=_name("STORAGE_CLASS"),
            pull_secret=_name("PULL_SECRET"),
            repository=found[2],
            plain_http=bool(found[1]),
            canary=_canary(),
        )
