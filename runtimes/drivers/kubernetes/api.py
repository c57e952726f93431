"""The API server, within one namespace. lightkube finds the address and the credentials."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import httpx2
from lightkube import ConfigError, KubeConfig
from lightkube.config import client_adapter
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.typing import Subprotocol

from runtimes.base.errors import RuntimeFailure
from runtimes.base.tools import SetupError

Json = dict[str, Any]

CALL_SECONDS = 15
_PROTOCOLS = [Subprotocol("v5.channel.k8s.io"), Subprotocol("v4.channel.k8s.io")]


class Unreachable(RuntimeFailure):
    """The API server did not answer, so no Pod's state is known."""


class Refused(RuntimeFailure):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes refused: {message[:400]}")
        self.status = status


async def attempts(seconds: float) -> AsyncIterator[float]:
    """Yields the elapsed seconds, with exponential backoff, until `seconds` have passed."""
    began, pause = time.monotonic(), 0.05
    while (elapsed := time.monotonic() - began) < seconds:
        yield elapsed
        await asyncio.sleep(pause)
        pause = min(pause * 1.15, 2)


class Api:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.pods, self.claims, self.events = (
            f"/api/v1/namespaces/{namespace}/{kind}" for kind in ("pods", "persistentvolumeclaims", "events")
        )
        # Never ~/.kube/config, which would hand the node whatever cluster its user last worked on.
        path = os.environ.get("STOCKADE_KUBERNETES_CONFIG")
        try:
            config = (KubeConfig.from_file(path) if path else KubeConfig.from_service_account()).get()
            if not (config and config.user and config.cluster.server.startswith("https://")):
                raise ConfigError("it needs a current context, with a user and an https server")
            self._tls = client_adapter.verify_cluster(config.cluster, config.user, config.abs_file)
            self._http = client_adapter.AsyncClient(
                config, client_adapter.ConnectionParams(httpx2.Timeout(CALL_SECONDS), trust_env=False)
            )
        except (ConfigError, OSError, ValueError, LookupError, TypeError) as error:
            raise SetupError(
                f"There are no usable credentials for Kubernetes: {error}. "
                "Run the node in a Pod, or set STOCKADE_KUBERNETES_CONFIG to a kubeconfig file."
            ) from error
        self.server = config.cluster.server.rstrip("/")

    async def _send(self, method: str, path: str, **options: Any) -> httpx2.Response:
        try:
            reply = await self._http.request(method, path, **options)
        except (httpx2.HTTPError, OSError, ConfigError) as error:
            raise Unreachable(f"Kubernetes cannot be reached: {error!r:.200}") from error
        if reply.is_success:
            return reply
        message = reply.reason_phrase
        with suppress(ValueError, LookupError, TypeError):
            message = str(reply.json()["message"])
        if reply.status_code in (429, 500, 502, 503, 504):
            raise Unreachable(f"Kubernetes could not answer: {message[:400]}")
        raise Refused(reply.status_code, message)

    async def _unless_not_found(self, method: str, path: str, **options: Any) -> Json | None:
        try:
            return (await self._send(method, path, **options)).json()
        except Refused as refusal:
            if refusal.status != 404:
                raise
        return None

    async def get(self, path: str) -> Json | None:
        return await self._unless_not_found("GET", path)

    async def items(self, path: str, **selectors: str) -> list[Json]:
        return (await self._send("GET", path, params=selectors)).json()["items"]

    async def create(self, path: str, manifest: Json) -> Json | None:
        """None if there is one of that name already."""
        try:
            return (await self._send("POST", path, json=manifest)).json()
        except Refused as refusal:
            if refusal.status != 409 or "already exists" not in str(refusal):
                raise
        return None

    async def delete(self, path: str, **options: Any) -> None:
        await self._unless_not_found("DELETE", path, json=options)

    async def patch(self, path: str, change: Json) -> None:
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        await self._unless_not_found("PATCH", path, json=change, headers=headers)

    async def execute(self, pod: str, container: str, argv: list[str]) -> ClientConnection:
        # A request first, which has lightkube renew a token that has expired.
        asked = (await self._send("GET", f"{self.pods}/{pod}")).request
        headers = {name: asked.headers[name] for name in ("Authorization",) if name in asked.headers}
        query = {"container": container, "command": argv, "stdin": 1, "stdout": 1, "stderr": 1}
        server = self.server.replace("https", "wss", 1)
        try:
            return await connect(
                f"{server}{self.pods}/{pod}/exec?{urlencode(query, doseq=True)}",
                ssl=self._tls,
                proxy=None,
                additional_headers=headers,
                subprotocols=_PROTOCOLS,
                compression=None,
                open_timeout=CALL_SECONDS,
                close_timeout=1,
                # A pong waits behind input that the far end has yet to take.
                ping_timeout=None,
            )
        except InvalidStatus as error:
            raise Refused(error.response.status_code, error.response.body.decode(errors="replace")) from error
        except (OSError, WebSocketException) as error:
            raise Unreachable(f"Kubernetes did not open an exec: {error!r:.200}") from error
