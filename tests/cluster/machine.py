"""One Kubernetes node: containerd and a kubelet, with a network, mounts, processes and cgroups of its own."""

import json
import resource
from contextlib import ExitStack, contextmanager

from tests import host_programs
from tests.client import eventually
from tests.cluster.namespaces import DIES_WITH_US, OWN_PROCESSES, Network, Process, cgroup_root

# A network namespace does not keep the kubelet from writing these to the host. It is shown plain files instead.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_INSIDE = """
cd "$0"
hostname "$1"
mount -t tmpfs tmpfs /run
mount --bind lib /var/lib
mount --bind log /var/log
for file in $(cd sysctls && find . -type f); do mount --bind "sysctls/$file" "/proc/sys/$file"; done
mount --make-rshared /
containerd --config containerd.toml & wait
"""
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
state = "/run/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
grpc.address = "{folder}/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{registry}/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{plugins}", conf_dir = "{folder}/cni"}}
registry.mirrors."{registry}".endpoint = ["http://{registry}"]
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
"""


class Machine(ExitStack):
    def __init__(self, cluster, number):
        super().__init__()
        self._cluster, self.name = cluster, f"machine-{number}"
        self.folder = cluster.folder / self.name
        self.address, self.pod_subnet = f"10.200.0.{10 + number}", f"10.201.{number}.0/24"

    def start(self):
        self.network = self.enter_context(Network())
        self._cluster.network.ip(
            f"link add {self.name} type veth peer name eth0 netns {self.network.pid}",
            f"link set {self.name} master br0 up",
            f"route add {self.pod_subnet} via {self.address}",
        )
        self.network.ip(
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            *(
                f"route add {each.pod_subnet} via {each.address}"
                for each in self._cluster.machines
                if each is not self
            ),
        )
        self._write_settings(self.enter_context(cgroup_root(f"{self._cluster.folder.name}-{self.name}")))
        inside = (
            *self.network.enter,
            *OWN_PROCESSES,
            "--uts",
            "bash",
            "-ec",
            _INSIDE,
            self.folder,
            self.name,
        )
        self._first = self.enter_context(Process(self.folder / "containerd.log", *inside)).child()
        # Only now are the host's sysctls covered.
        eventually((self.folder / "containerd.sock").exists)
        self._start_kubelet()
        self.callback(lambda: self._kubelet.__exit__())

    def _write_settings(self, cgroup):
        folder, cluster = self.folder, self._cluster
        ipam = {"type": "host-local", "subnet": self.pod_subnet, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipMasq": False, "ipam": ipam}
        certificate = cluster.identity(self.name, f"system:node:{self.name}", "system:nodes", self.address)
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{folder}/containerd.sock",
            "address": self.address,
            "tlsCertFile": str(certificate),
            "tlsPrivateKeyFile": str(certificate),
            "authentication": {"x509": {"clientCAFile": str(cluster.folder / "ca.crt")}},
            "cgroupDriver": "cgroupfs",
            "cgroupRoot": cgroup,
            "failCgroupV1": False,
            "failSwapOn": False,
            "enforceNodeAllocatable": [],
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "podPidsLimit": 1024,
            "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            "makeIPTablesUtilChains": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": dict.fromkeys(
                ("memory.available", "nodefs.available", "nodefs.inodesFree", "imagefs.available"), "0%"
            ),
            "resolvConf": "",
            "clusterDNS": [cluster.address],
            "clusterDomain": "cluster.local",
            "volumePluginDir": str(folder / "plugins"),
        }
        plugins = next(path for path in host_programs.folders("usr/lib/cni/bridge")).removesuffix("/bridge")
        files = {
            "containerd.toml": _CONTAINERD.format(folder=folder, registry=cluster.registry, plugins=plugins),
            "cni/10-pods.conflist": json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}),
            "kubelet.json": json.dumps(kubelet),
            "lib/.keep": "",
            "log/.keep": "",
            **{f"sysctls/{name}": f"{value}\n" for name, value in KUBELET_SYSCTLS.items()},
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def _start_kubelet(self):
        self._kubelet = Process(
            self.folder / "kubelet.log",
            *(
                "nsenter",
                f"--target={self._first}",
                "--mount",
                "--pid",
                "--net",
                "--uts",
                *DIES_WITH_US,
                "kubelet",
            ),
            f"--config={self.folder}/kubelet.json",
            f"--kubeconfig={self._cluster.folder}/{self.name}.conf",
            f"--hostname-override={self.name}",
            f"--node-ip={self.address}",
            f"--containerd={self.folder}/containerd.sock",
        )

    @contextmanager
    def kubelet_stopped(self):
        """Its Pods run on."""
        self._kubelet.__exit__()
        try:
            yield
        finally:
            self._start_kubelet()
