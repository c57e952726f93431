"""A real Kubernetes cluster of two machines, with a registry and DNS, in network namespaces of its own."""

import json
import shutil
import ssl
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import trustme

from tests import host_programs
from tests.client import eventually
from tests.cluster.machine import KUBELET_SYSCTLS, Machine
from tests.cluster.namespaces import OWN_PROCESSES, Network, Process
from tests.cluster.policies import Enforcer
from tests.images import making
from tests.stack import ROOT

NAMESPACE = "stockade-sandboxes"
VOLUMES = 120
_COREFILE = """
cluster.local {{
  bind {address}
  kubernetes {{
    kubeconfig {folder}/admin.conf test
  }}
}}
"""


def _host_sysctls():
    return {name: Path("/proc/sys", name).read_text() for name in (*KUBELET_SYSCTLS, "net/ipv4/ip_forward")}


class Cluster(ExitStack):
    address = "10.200.0.1"
    server, registry = f"https://{address}:6443", f"{address}:5000"

    def __enter__(self):
        before = _host_sysctls()
        self.callback(lambda: self._require_unchanged(before))
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _require_unchanged(self, sysctls):
        assert _host_sysctls() == sysctls

    def _start(self):
        self.folder = Path(tempfile.mkdtemp(prefix="stockade-cluster-", dir="/var/tmp"))
        self.callback(shutil.rmtree, self.folder)
        self.network = self.enter_context(Network())
        self.network.ip(
            "link add br0 type bridge", f"address add {self.address}/24 dev br0", "link set br0 up"
        )
        self._ca = trustme.CA()
        self._ca.cert_pem.write_to_path(self.folder / "ca.crt")
        tls = ssl.create_default_context(cafile=self.folder / "ca.crt")
        tls.load_cert_chain(self.identity("admin", "admin", "system:masters", self.address))
        self.admin = self.enter_context(
            httpx.Client(base_url=self.server, verify=tls, trust_env=False, timeout=30)
        )
        self.machines = [Machine(self, number) for number in (1, 2)]
        with self.network.entered():
            self._start_control_plane()
            self._start_registry()
            for machine in self.machines:
                self.enter_context(machine).start()
            self._provision()
            self.enforcer = self.enter_context(Enforcer(self))
            self.wait_until_ready()

    def identity(self, file, name, group, address):
        """Writes a key with its certificate, and a kubeconfig for them."""
        path = self.folder / f"{file}.pem"
        issued = self._ca.issue_cert(address, common_name=name, organization_name=group)
        issued.private_key_and_cert_chain_pem.write_to_path(path)
        self._kubeconfig(file, {"client-certificate": str(path), "client-key": str(path)})
        return path

    def _kubeconfig(self, file, user):
        cluster = {"server": self.server, "certificate-authority": str(self.folder / "ca.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / f"{file}.conf").write_text(json.dumps(config))

    def _daemon(self, name, *arguments):
        return Process(self.folder / f"{name}.log", *self.network.enter, *OWN_PROCESSES, name, *arguments)

    def _start_control_plane(self):
        folder, etcd = self.folder, "http://127.0.0.1:2379"
        trustme.CA().private_key_pem.write_to_path(folder / "tokens.key")
        urls = (f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}")
        self.enter_context(self._daemon("etcd", f"--data-dir={folder}/etcd", *urls))
        self._start_api_server()
        self.callback(lambda: self._api_server.__exit__())
        shared = (f"--kubeconfig={folder}/admin.conf", "--leader-elect=false", "--secure-port=0")
        self.enter_context(self._daemon("kube-scheduler", *shared))
        own = (f"--root-ca-file={folder}/ca.crt", f"--flex-volume-plugin-dir={folder}/plugins")
        self.enter_context(self._daemon("kube-controller-manager", *shared, *own))
        (folder / "Corefile").write_text(_COREFILE.format(address=self.address, folder=folder))
        self.enter_context(self._daemon("coredns", "-conf", folder / "Corefile"))

    def _start_api_server(self):
        folder = self.folder
        flags = {
            "etcd-servers": "http://127.0.0.1:2379",
            **dict.fromkeys(("bind-address", "advertise-address"), self.address),
            "service-cluster-ip-range": "10.96.0.0/24",
            **dict.fromkeys(("tls-cert-file", "tls-private-key-file"), folder / "admin.pem"),
            **dict.fromkeys(("kubelet-client-certificate", "kubelet-client-key"), folder / "admin.pem"),
            **dict.fromkeys(("client-ca-file", "kubelet-certificate-authority"), folder / "ca.crt"),
            **dict.fromkeys(
                ("service-account-key-file", "service-account-signing-key-file"), folder / "tokens.key"
            ),
            "service-account-issuer": self.server,
            "allow-privileged": "true",
            "authorization-mode": "Node,RBAC",
            "kubelet-preferred-address-types": "InternalIP",
        }
        self._api_server = self._daemon(
            "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())
        )
        eventually(lambda: self._answers(f"{self.server}/readyz"), 120)

    def _answers(self, url):
        with suppress(httpx.TransportError):
            return self.admin.get(url).is_success
        return False

    @contextmanager
    def api_server_stopped(self):
        self._api_server.__exit__()
        try:
            yield
        finally:
            self._start_api_server()

    def _start_registry(self):
        storage = {"filesystem": {"rootdirectory": str(self.folder / "registry")}}
        settings = {"version": "0.1", "storage": storage, "http": {"addr": self.registry}}
        (self.folder / "registry.json").write_text(json.dumps(settings))
        self.enter_context(self._daemon("docker-registry", "serve", self.folder / "registry.json"))
        eventually(lambda: self._answers(f"http://{self.registry}/v2/"))
        command = ["/bin/sh", "-c", "trap exit TERM; sleep inf & wait"]
        self.push(making.oci_layout(self.folder / "pause", making.busybox(), command=command), "pause:1")

    def push(self, image, name):
        skopeo = host_programs.wrapped("skopeo", self.folder / "bin")
        options = ("--insecure-policy", "copy", "--dest-tls-verify=false")
        self.network.run(skopeo, *options, image, f"docker://{self.registry}/{name}")

    def _provision(self):
        """The machines share a disk, and each folder on it serves one claim."""
        self.kubectl("apply", "--kustomize", ROOT / "deploy/kubernetes/sandboxes")
        default = {"name": "folders", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
        storage = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
        self.create("/apis/storage.k8s.io/v1/storageclasses", metadata=default, **storage)
        for name in ("plain", "other"):
            self.create("/apis/node.k8s.io/v1/runtimeclasses", metadata={"name": name}, handler="runc")
        for number in range(VOLUMES):
            (path := self.folder / f"volumes/v{number}").mkdir(parents=True)
            path.chmod(0o777)
            spec = {
                "capacity": {"storage": "200Gi"},
                "accessModes": ["ReadWriteOnce"],
                "hostPath": {"path": str(path)},
            }
            self.create(
                "/api/v1/persistentvolumes",
                metadata={"name": path.name},
                spec=spec | {"storageClassName": "folders"},
            )
        token = self.kubectl("create", "token", "node", "--namespace=stockade", "--duration=24h")
        self._kubeconfig("node", {"token": token.strip()})

    def wait_until_ready(self):
        def ready():
            nodes = self.items("/api/v1/nodes")
            states = [
                each["status"]
                for node in nodes
                for each in node["status"]["conditions"]
                if each["type"] == "Ready"
            ]
            return states == ["True", "True"] and not any(node["spec"].get("taints") for node in nodes)

        eventually(lambda: ready() and self.items(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts"), 120)

    def settings(self):
        """For a node that has exactly the rights of deploy/kubernetes."""
        return {
            "KUBERNETES_CONFIG": self.folder / "node.conf",
            "KUBERNETES_REPOSITORY": f"http://{self.registry}/sandboxes",
            "KUBERNETES_CANARY": self.address,
            "KUBERNETES_RUNTIME_CLASS": "plain",
        }

    def kubectl(self, *arguments, user="admin", check=True):
        command = ["kubectl", f"--kubeconfig={self.folder}/{user}.conf", f"--cache-dir={self.folder}/cache"]
        done = subprocess.run(
            [*command, *arguments], env=host_programs.environment(), capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout if check else done

    def items(self, path):
        return self.admin.get(path).raise_for_status().json()["items"]

    def create(self, path, **manifest):
        reply = self.admin.post(path, json=manifest)
        assert reply.is_success, reply.text

    def pods(self, role="sandbox"):
        return self.items(f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=stockade/role={role}")

    def pod_of(self, session):
        return next((pod for pod in self.pods() if pod["metadata"]["name"] == name_of(session)), None)

    def machine_of(self, session):
        return next(each for each in self.machines if each.name == self.pod_of(session)["spec"]["nodeName"])

    def volume_of(self, session):
        claim = self.admin.get(f"/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims/{name_of(session)}")
        return self.folder / "volumes" / claim.json()["spec"]["volumeName"] if claim.is_success else None

    @contextmanager
    def cordoned(self, *machines):
        self.kubectl("cordon", *(each.name for each in machines))
        try:
            yield
        finally:
            self.kubectl("uncordon", *(each.name for each in machines))
            self.wait_until_ready()


def name_of(session):
    return f"stockade-{session.id.replace('-', '')}"
