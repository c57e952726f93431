"""The Helm chart: what it renders, and a pool of two real nodes on the test cluster."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.client import eventually
from tests.cluster.chart import CHART, Release, helm
from tests.cluster.fixtures import beside
from tests.stack import ROOT

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

LEAST = {
    "publicUrl": "https://stockade.example.com",
    "image": {"repository": "registry.example.com/stockade"},
}
EVERY_OPTION = LEAST | {
    "autoscaler": {"enabled": True, "selector": {"job": "stockade"}},
    "web": {"from": [{"namespaceSelector": {}}], "settings": {"STOCKADE_MAX_DISK_MB": 10_000_000}},
    "worker": {"egress": [], "podAnnotations": {"example.com/note": "a: b"}, "priorityClassName": "high"},
    "node": {
        "defaultImage": "docker://registry.example.com/python:3.12",
        "egress": [{"ports": [{"port": 443}]}],
        "nodeSelector": {"pool": "sandboxes"},
        "tolerations": [{"key": "sandboxes", "operator": "Exists"}],
        "serviceAccountName": "bucket",
        "storage": {"className": "fast", "whenScaled": "Delete"},
    },
}
SMALL = {"memory_mb": 256, "disk_mb": 256}
# It counts its requests, so a server that had been started again would be found out.
SERVER = """
import itertools, socket
listener = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
for count in itertools.count(1):
    with listener.accept()[0] as client:
        client.send(b"%d" % count)
"""
ASK_SERVER = "echo $kept $(cat </dev/tcp/127.0.0.1/8000)"


def accepted(cluster, *source):
    """By kind and name, as the API server would store them."""
    options = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json")
    items = json.loads(cluster.kubectl("apply", *source, *options))["items"]
    return {(each["kind"], each["metadata"]["name"]): each for each in items}


def rendered(cluster, values):
    done = helm("template", "s", CHART, values=values)
    assert done.returncode == 0, done.stderr
    (path := cluster.folder / "rendered.yaml").write_text(done.stdout)
    return accepted(cluster, "--filename", path)


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


@pytest.mark.parametrize("values", [LEAST, EVERY_OPTION])
def test_helm_finds_no_fault(values):
    done = helm("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"publicUrl": ""}, "publicUrl"),
        ({"node": {"replica": 3}}, "replica"),
        ({"node": {"resources": {"limits": {"memory": None}}}}, "memory"),
        ({"settings": {"STOCKADE_DATABASE_URL": "postgresql://db.example.com/a"}}, "STOCKADE_DATABASE_URL"),
    ],
)
def test_a_wrong_value_is_named(wrong, named):
    done = helm("template", "s", CHART, values=LEAST | wrong)
    assert done.returncode
    assert named in done.stderr


def test_every_option_is_accepted_and_nodes_get_no_secret_but_their_own(cluster, beside_cluster):
    made = rendered(cluster, EVERY_OPTION)
    node = json.dumps(pod_of(made["StatefulSet", "s-node"]))
    assert "node-keys" in node
    assert not [word for word in ("urls", "console-keys", "secretRef", "secretKeyRef") if word in node]
    (metric,) = made["HorizontalPodAutoscaler", "s-node"]["spec"]["metrics"]
    assert metric["external"]["target"] == {"type": "AverageValue", "averageValue": "800m"}
    env = pod_of(made["Deployment", "s-web"])["containers"][0]["env"]
    assert {"name": "STOCKADE_MAX_DISK_MB", "value": "10000000"} in env


def test_web_and_workers_are_confined_as_in_the_drivers_manifests(cluster, beside_cluster):
    def confinement(workload):
        (container,) = (pod := pod_of(workload))["containers"]
        of_pod = [pod[name] for name in ("securityContext", "automountServiceAccountToken", "volumes")]
        return of_pod, [container[name] for name in ("securityContext", "resources", "volumeMounts")]

    chart, plain = rendered(cluster, LEAST), accepted(cluster, "--kustomize", ROOT / "deploy/kubernetes")
    for name in ("web", "worker"):
        assert confinement(chart["Deployment", f"s-{name}"]) == confinement(plain["Deployment", name])


@pytest.fixture(scope="module")
def release(cluster):
    with beside(cluster), Release(cluster) as installed:
        installed.install()
        yield installed


class Remembering:
    """A session with a shell variable and a server."""

    def __init__(self, owner, **limits):
        self.session, self._asked = owner.session(limits=SMALL | limits), 0
        self.session.request("PUT", "/files?path=server.py", content=SERVER).raise_for_status()
        self.session.sh(f"kept={self.session.id}; read < <(python3 server.py)", shell="main")

    def check(self):
        """Gives its node."""
        self._asked += 1
        assert self.session.sh(ASK_SERVER, shell="main") == f"{self.session.id} {self._asked}"
        return self.session.get()["node"]


def on_each_node(release, owner, **limits):
    found = []
    for other in ("stockade-node-1", "stockade-node-0"):
        release.operator.ok("POST", f"/nodes/{other}/cordon")
        found.append(Remembering(owner, **limits))
        release.operator.ok("POST", f"/nodes/{other}/uncordon")
    assert [each.check() for each in found] == ["stockade-node-0", "stockade-node-1"]
    return found


def traces(cluster, pod):
    """The cgroups and the loop devices that a node's Pod has on its machine."""
    container = pod["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
    tops = [
        top for depth in ("", "*/") for top in Path("/sys/fs/cgroup").glob(depth + cluster.folder.name + "-*")
    ]
    claim = json.loads(
        cluster.kubectl("get", "pvc", f"data-{pod['metadata']['name']}", "-n", "pool", "-ojson")
    )
    pool_file = cluster.folder / "volumes" / claim["spec"]["volumeName"] / "stockade/node/pool-v1.xfs"
    # While a volume has its loop device, so has the pool that it is in.
    loops = subprocess.check_output(["losetup", "--associated", pool_file], text=True).splitlines()
    return [str(path) for top in tops for path in top.glob(f"**/{container}/**/")], loops


def test_a_node_keeps_within_its_pod_and_its_sandboxes_outlive_its_process(cluster, release):
    assert len({pod["spec"]["nodeName"] for pod in release.pods("node")}) == 2
    for node in release.nodes().values():
        assert (node["state"], node["host_cores"], node["host_memory_mb"]) == ("ready", 1, 3072)
    # More than its Pod has.
    kept = Remembering(release.owner(), cpus=2)
    name, key = kept.check(), kept.session.id.replace("-", "")
    (pod,) = (each for each in release.pods("node") if each["metadata"]["name"] == name)
    cgroups, loops = traces(cluster, pod)
    assert loops
    assert [path for path in cgroups if path.endswith(key)]

    (pid,) = re.findall(r"started node \(pid (\d+)\)", release.kubectl("logs", name))
    release.run(name, "sh", "-c", f"kill -KILL {pid}")
    eventually(lambda: "restarting it" in release.kubectl("logs", name))
    eventually(lambda: kept.session.request("POST", "/commands", json={"command": "true"}).is_success, 60)
    assert kept.check() == name
    assert kept.session.get()["generation"] == 1
    kept.session.ok("DELETE")


def test_a_rolling_restart_and_a_scale_down_lose_no_memory(cluster, release):
    owner = release.owner()
    running, sleeping = on_each_node(release, owner), on_each_node(release, owner)
    for each in sleeping:
        each.session.suspend()
    before = release.pods("node")

    release.upgrade(podAnnotations={"example.com/restarted": "once"})
    release.kubectl("rollout", "status", "statefulset/stockade-node", "--timeout=400s")
    after = release.pods("node")
    assert not {pod["metadata"]["uid"] for pod in before} & {pod["metadata"]["uid"] for pod in after}
    for each in running:
        # By itself, and not because it was used.
        assert each.session.until(90, state="running")["generation"] > 1
    for each in (*running, *sleeping):
        each.check()
    assert [traces(cluster, pod)[0] for pod in before] == [[], []]

    kept = [*running, *sleeping, *on_each_node(release, owner)]
    release.upgrade(replicas=1)
    eventually(lambda: len(release.pods("node")) == 1, 200)
    assert {each.check() for each in kept} == {"stockade-node-0"}
    drains = release.operator.ok("GET", "/events?kind=node_drained")["items"]
    assert [each["detail"]["node"] for each in drains] == [f"stockade-node-{number}" for number in (1, 0, 1)]
    eventually(lambda: traces(cluster, after[1]) == ([], []))
    assert "Traceback" not in release.log


def test_a_pod_that_cannot_drain_leaves_nothing_on_its_machine_and_keeps_the_files(cluster, release):
    (session := release.owner().session(limits=SMALL)).sh("echo kept > file")
    name = session.until_quiet()["node"]
    (pod,) = (each for each in release.pods("node") if each["metadata"]["name"] == name)
    release.kubectl("scale", "deploy/stockade-worker", "--replicas=0")
    eventually(lambda: not release.pods("worker"), 60)
    release.kubectl("delete", "pod", name, "--grace-period=5", "--timeout=90s")
    assert traces(cluster, pod)[0] == []

    release.kubectl("scale", "deploy/stockade-worker", "--replicas=1")
    session.until(200, state="suspended", kept="files")
    assert session.sh("cat file") == "kept"
