"""A registry on loopback, with a token service and a host for blobs, as the large ones have."""

import base64
import gzip
import hashlib
import json
import threading
import uuid
from contextlib import ExitStack

import zstandard

from runtimes.images.oci import own_architecture
from tests.client import eventually
from tests.images.making import OCI
from tests.servers import Handler, Server

USERNAME, PASSWORD = "robot", "registry-password-0123"
LOGIN = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class _Handler(Handler):
    def route_v2(self):
        registry = self.server.registry
        *_, kind, version = self.path.split("/")
        if self.headers["Authorization"] not in registry.tokens:
            return self.reply(401, WWW_Authenticate=f'Bearer realm="{registry.realm}",service="the registry"')
        if registry.tokens_work_once:
            # As if it had expired by the next request.
            registry.tokens.remove(self.headers["Authorization"])
        if version not in registry.content:
            return self.reply(404)
        if kind == "blobs":
            return self.reply(307, Location=f"{registry.blob_url}/blob/{version}?signature=1")
        return self.reply(200, registry.content[version], **registry.manifest_headers)

    def route_token(self):
        registry = self.server.registry
        wanted = {"service": "the registry", "scope": "repository:team/tools:pull"}
        if self.query != wanted or (registry.private and self.headers["Authorization"] != LOGIN):
            return self.reply(401, {"you sent": self.headers["Authorization"]})
        registry.tokens.add(f"Bearer {(token := uuid.uuid4().hex)}")
        return self.reply(200, {"token": token})

    def route_blob(self):
        registry = self.server.registry
        content = registry.content[self.path.split("/")[2].partition("?")[0]]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:10])
        registry.sending.set()
        registry.may_finish.wait()
        self.wfile.write(content[10:])


class Registry(ExitStack):
    """Clear `may_finish` to stall every blob halfway."""

    def __init__(self, stack):
        super().__init__()
        self._stack, self._tenants = stack, set()
        self.callback(self._erase_images)
        self.content, self.tokens, self.private = {}, set(), False
        self.tokens_work_once, self.manifest_headers = True, {}
        self.sending, self.may_finish = threading.Event(), threading.Event()
        self.may_finish.set()
        self.servers = self.api, self.auth, self.blobs = [
            self.enter_context(Server(_Handler, name, registry=self))
            for name in ("registry", "auth", "blobs")
        ]
        self.realm, self.blob_url = f"{self.auth.url}/token", self.blobs.url
        self.callback(self.may_finish.set)

    def source(self, version):
        return f"docker://{self.api.authority}/team/tools{'@' if ':' in version else ':'}{version}"

    def add(self, kind, content, **fields):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.content[digest := digest_of(content)] = content
        return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(content), **fields}

    def manifest(self, *layers, env=(), architecture=None):
        """Its layers are gzip and zstd by turns."""
        platform = {"os": "linux", "architecture": architecture or own_architecture()}
        packed = [
            self.add("layer.v1.tar+zstd", zstandard.compress(each))
            if number % 2
            else self.add("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0))
            for number, each in enumerate(layers)
        ]
        config = self.add("config.v1+json", platform | {"config": {"Env": list(env)}})
        return self.add("manifest.v1+json", {"config": config, "layers": packed}, platform=platform)

    def tag(self, document):
        """Gives its source."""
        self.content[tag := uuid.uuid4().hex] = json.dumps(document).encode()
        return self.source(tag)

    def push(self, *layers, env=()):
        """Under an index, behind an image for another machine."""
        return self.tag({"manifests": [self.manifest(architecture="s390x"), self.manifest(*layers, env=env)]})

    def push_for_docker(self, layer):
        """Docker wants the fields that our importer does without, and keeps its token. Gives its reference."""
        self.tokens_work_once, self.manifest_headers = False, {"Content_Type": f"{OCI}.manifest.v1+json"}
        rootfs = {"type": "layers", "diff_ids": [digest_of(layer)]}
        config = self.add(
            "config.v1+json", {"os": "linux", "architecture": own_architecture(), "rootfs": rootfs}
        )
        layers = [self.add("layer.v1.tar+gzip", gzip.compress(layer, 1, mtime=0))]
        self.add("manifest.v1+json", manifest := {"schemaVersion": 2, "config": config, "layers": layers})
        return self.tag(manifest).removeprefix("docker://")

    def allow(self, tenant, *servers):
        self._tenants.add(tenant)
        return [self._stack.allow(tenant, server) for server in servers or self.servers]

    def _erase_images(self):
        """The store outlasts the installation, so what was imported must not stay in it."""
        operator = self._stack.operator
        for tenant in self._tenants:
            if operator.get(f"/tenants/{tenant}").status_code == 404:
                continue
            for session in operator.ok("GET", f"/sessions?tenant={tenant}")["items"]:
                operator.ok("DELETE", f"/sessions/{session['id']}")
            for image in operator.ok("GET", f"/images?tenant={tenant}")["items"]:
                if image["id"]:
                    operator.ok("DELETE", f"/images/{image['id']}")
            eventually(
                lambda tenant=tenant: not operator.ok("GET", f"/tenants/{tenant}")["usage"]["image_bytes"]
            )
