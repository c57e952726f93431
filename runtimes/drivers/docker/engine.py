"""Calling the engine. Every call here blocks, so the driver makes them in threads."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from docker import APIClient
from docker.errors import APIError, DockerException, NotFound
from urllib3.exceptions import HTTPError

from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.base.tools import SetupError
from runtimes.drivers.docker.address import Address

CALL_SECONDS = 60
# Long enough to move the largest image, snapshot or volume on a slow disk.
TRANSFER_SECONDS = 900
REMOVAL_SECONDS = 30
DESCRIBE_SECONDS = 10

Json = dict[str, Any]


class Engine:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._version = "auto"
        self._local = threading.local()

    def api(self, seconds: int = CALL_SECONDS) -> APIClient:
        """Each thread has its own, since a shared client closes connections that others are using."""
        if (client := getattr(self._local, "client", None)) is None:
            client = _Client(
                self.address.url,
                version=self._version,
                timeout=seconds if self._version == "auto" else CALL_SECONDS,
                tls=self.address.tls_config() or False,
                num_pools=1,
            )
            # Kept only once the version is known, with the usual timeout for sending.
            if self._version == "auto":
                self._version = client.api_version
                client.close()
                return self.api(seconds)
            self._local.client = client
        client.timeout = seconds
        return client

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except APIError as error:
            raise RuntimeFailure(f"The Docker engine refused: {str(error.explanation)[:500]}") from error
        except SetupError as error:
            raise RuntimeFailure(str(error)) from error
        except (DockerException, HTTPError, OSError) as error:
            if type(error).__module__ == "builtins" and not isinstance(error, ConnectionError | TimeoutError):
                raise RuntimeFailure(f"A file of the node could not be used: {error}") from error
            cause = _root_cause(error)
            raise RuntimeFailure(
                f"The Docker engine at {self.address.url} does not answer: {cause}."
            ) from error

    def request(self, method: str, path: str, seconds: int = CALL_SECONDS, **arguments: Any) -> Any:
        """For what the `docker` package has no method for."""
        api = self.api(seconds)
        response = api.request(
            method, f"{api.base_url}/v{api.api_version}{path}", timeout=seconds, **arguments
        )
        api._raise_for_status(response)  # type: ignore[attr-defined]
        return response

    def describe(self) -> Json:
        api = self.api(DESCRIBE_SECONDS)
        return dict(api.info()) | {"ApiVersion": api.api_version}

    def container(self, name: str) -> Json | None:
        with suppress(NotFound):
            return dict(self.api().inspect_container(name))
        return None

    def archive(self, container: str, path: str) -> Any:
        """A reply that streams a tar. The caller closes it."""
        asked: Json = {"params": {"path": path}, "headers": {"Accept-Encoding": "identity"}, "stream": True}
        return self.request("GET", f"/containers/{container}/archive", TRANSFER_SECONDS, **asked)

    def has_file(self, container: str, path: str) -> bool:
        with suppress(NotFound):
            self.request("HEAD", f"/containers/{container}/archive", params={"path": path})
            return True
        return False

    def remove_container(self, name: str) -> None:
        """Return once it is seen to be gone, with its unnamed volumes."""
        deadline = time.monotonic() + REMOVAL_SECONDS
        while True:
            try:
                self.api().remove_container(name, v=True, force=True)
            except NotFound:
                return
            except APIError as error:
                # A node that was killed may have left a removal under way.
                if error.status_code != 409 or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)


class _Client(APIClient):
    def merge_environment_settings(self, url: Any, proxies: Any, stream: Any, verify: Any, cert: Any) -> Any:
        # The host's proxy and CA bundle are for the internet, and would replace the engine's own CA.
        return {"proxies": {}, "stream": stream, "verify": self.verify, "cert": self.cert}


def _root_cause(error: BaseException) -> str:
    while error.__context__:
        error = error.__context__
    return str(getattr(error, "strerror", None) or error)[:200]


def streamed(write: Callable[[BinaryIO], object]) -> Iterator[bytes]:
    """What `write` writes. If it fails so does the upload, or the engine would take half a tar as whole."""
    reading, writing = os.pipe()

    def produce() -> None:
        with open(writing, "wb") as file:
            write(file)

    with ThreadPoolExecutor(1) as thread, open(reading, "rb") as source:
        produced = thread.submit(produce)
        while chunk := source.read(MIB):
            yield chunk
        produced.result()
