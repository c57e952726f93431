"""The Helm chart, installed on the test cluster with PostgreSQL, Redis and a bucket beside it."""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx

from runtimes.images.image_store import DEFAULT_NAME, ImageStore
from tests import builds, host_programs
from tests.client import Client, eventually
from tests.images import making
from tests.scale.services import ObjectStore, Postgres, Redis
from tests.scale.spread import make_keys
from tests.stack import ROOT, Stack, shared_store

CHART = ROOT / "deploy/helm/stockade"
NAMESPACE = "pool"
_IN_SMALL_IMAGE = ("usr/bin/bash", "usr/bin/python3*", "usr/lib/python3.*/**/*", "usr/lib64/*")
# Python's and bash's are all smaller.
_LARGEST_LIBRARY = 5 * 2**20


def helm(*arguments, values):
    command = [host_programs.find("helm"), *map(str, arguments), "--values=-"]
    # Without a home, it leaves its cache in the checkout.
    with tempfile.TemporaryDirectory() as home:
        options = {"env": {"HOME": home}, "capture_output": True, "text": True}
        return subprocess.run(command, input=json.dumps(values), **options)


def _stockade_image(path):
    """Set up as the Dockerfile's is. Building that takes minutes, so its programs are mounted from here."""
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    env = re.search(r"^ENV (.*)", dockerfile, re.MULTILINE)[1].replace(
        "$PATH", "/usr/local/bin:/usr/bin:/sbin"
    )
    skopeo = host_programs.wrapped("skopeo", path.with_name("bin"))
    programs = {
        "stockade": f'#!/bin/sh\nPYTHONPATH={ROOT} exec {sys.executable} -m console.cli "$@"\n'.encode(),
        "tini": Path(host_programs.find("tini-static")).read_bytes(),
        "skopeo": skopeo.read_bytes(),
    }
    layer = making.layer(
        *(making.link(name, f"usr/{name}") for name in ("bin", "sbin", "lib", "lib64")),
        *(making.folder(name, mode=0o1777) for name in ("tmp", "var/tmp")),
        *(making.entry(f"opt/stockade/bin/{name}", content) for name, content in programs.items()),
        *(
            making.entry(f"etc/{name}", Path("/etc", name).read_bytes())
            for name in ("mke2fs.conf", "os-release")
        ),
        making.entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nstockade:x:10001:10001::/data:/bin/sh\n"),
        making.entry("etc/containers/policy.json", b'{"default": [{"type": "insecureAcceptAnything"}]}'),
    )
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
    return making.oci_layout(path, layer, env=env.split(), entrypoint=entrypoint)


def _small_default_image(path):
    """Busybox, with bash and Python from the real one."""
    root = ImageStore(shared_store()).named(DEFAULT_NAME).rootfs
    libraries = [
        each for each in root.glob("usr/lib/*-linux-gnu/*.so*") if each.lstat().st_size < _LARGEST_LIBRARY
    ]
    entries = [making.link(name, f"usr/{name}") for name in ("lib", "lib64")]
    for each in (*libraries, *(found for pattern in _IN_SMALL_IMAGE for found in root.glob(pattern))):
        name = str(each.relative_to(root))
        if each.is_symlink():
            entries.append(making.link(name, each.readlink()))
        elif each.is_file():
            entries.append(making.entry(name, each.read_bytes()))
    return making.oci_layout(
        path, making.busybox(), making.layer(*entries, making.link("bin/bash", "/usr/bin/bash"))
    )


def _mounting(*folders):
    named = {f"host-{number}": str(folder) for number, folder in enumerate(dict.fromkeys(map(Path, folders)))}
    return {
        "extraVolumes": [{"name": name, "hostPath": {"path": path}} for name, path in named.items()],
        "extraVolumeMounts": [
            {"name": name, "mountPath": path, "readOnly": True} for name, path in named.items()
        ],
    }


class Release(ExitStack):
    """Use it in the cluster's network."""

    tenant, member = Stack.tenant, Stack.member

    def __init__(self, cluster):
        super().__init__()
        self._cluster = cluster

    def install(self):
        cluster, folder = self._cluster, self._cluster.folder
        postgres, redis, bucket = (
            self.enter_context(service(cluster.address)) for service in (Postgres, Redis, ObjectStore)
        )
        cluster.push(_stockade_image(folder / "stockade-image"), "stockade:0.1.0")
        cluster.kubectl("create", "namespace", NAMESPACE)
        keys = make_keys(folder / "keys", f"stockade-nodes.{NAMESPACE}.svc.cluster.local")
        for side in ("console", "node"):
            self.kubectl("create", "secret", "generic", f"{side}-keys", f"--from-file={keys / side}")
        urls = {"DATABASE": postgres.new_database(), "REDIS": redis.url, "STORAGE": bucket.url("pool")}
        literals = (f"--from-literal=STOCKADE_{name}_URL={url}" for name, url in urls.items())
        self.kubectl("create", "secret", "generic", "urls", *literals)

        programs = ("/usr", "/etc/ssl", sys.base_prefix, sys.prefix, ROOT)
        console = {"replicas": 1, "resources": {"requests": {"cpu": "50m"}}, **_mounting(*programs)}
        runsc, image = builds.current().binary, folder / "default-image"
        self._values = {
            "publicUrl": "http://localhost",
            "image": {"repository": f"{cluster.registry}/stockade"},
            "settings": {"STOCKADE_SPARES": 0},
            "web": console,
            "worker": console,
            "node": {
                "resources": {"requests": {"cpu": "100m"}, "limits": {"cpu": 1, "memory": "3Gi"}},
                "drainSeconds": 120,
                "defaultImage": _small_default_image(image),
                "settings": {"STOCKADE_RUNSC": str(runsc)},
                **_mounting(*programs, runsc.parent, image, shared_store() / "test-tools"),
            },
        }
        self.upgrade()
        self.url = f"http://{self.pods('web')[0]['status']['podIP']}:8000"
        self.operator = self._as_if_proxied(
            Client(self.url, self.run("deploy/stockade-web", "stockade", "token"), "operator", "default")
        )
        eventually(lambda: httpx.get(f"{self.url}/healthz", headers={"Host": "localhost"}).is_success, 120)

    def upgrade(self, **node):
        """Returns once Helm has seen every Pod ready."""
        self._values["node"] |= node
        place = (f"--kubeconfig={self._cluster.folder}/admin.conf", f"--namespace={NAMESPACE}")
        options = ("--install", "--wait", "--timeout=400s")
        done = helm("upgrade", "stockade", CHART, *place, *options, values=self._values)
        assert done.returncode == 0, f"{done.stderr}\n{self.kubectl('get', 'events')}\n{self.log}"

    @staticmethod
    def _as_if_proxied(client):
        client.headers["Host"] = "localhost"
        return client

    def owner(self):
        return self._as_if_proxied(self.member(self.tenant()))

    def kubectl(self, *arguments, **options):
        return self._cluster.kubectl(f"--namespace={NAMESPACE}", *arguments, **options)

    def run(self, pod, *command):
        return self.kubectl("exec", pod, "--", *command).strip()

    def pods(self, part):
        selector = f"app.kubernetes.io/component={part}"
        return self._cluster.items(f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector={selector}")

    def nodes(self):
        return {node["name"]: node for node in self.operator.ok("GET", "/nodes")["items"]}

    @property
    def log(self):
        options = ("--selector=app.kubernetes.io/name=stockade", "--all-containers", "--prefix", "--tail=40")
        return self.kubectl("logs", *options, "--ignore-errors", check=False).stdout
