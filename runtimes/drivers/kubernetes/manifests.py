"""The Pods and the claim. Every Pod meets the restricted Pod Security Standard, and has no token."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from runtimes.drivers import gpu_resource
from runtimes.drivers.kubernetes.api import Json
from runtimes.drivers.kubernetes.settings import Settings
from runtimes.guest import pod, pod_jobs
from runtimes.images.agents import GUEST_PATH, PYTHON_ARGV
from runtimes.images.oci import own_architecture
from runtimes.protocol.specs import Spec, host_memory_mb
from runtimes.storage.volumes import DURABLE_FOLDERS, USER_ID

ROLE, SESSION = "stockade/role", "stockade/session"
# It keeps the Pod, and so its final status, until the node has read that.
FINALIZER = "stockade/confirm-stop"
# Whatever a container writes to this file is copied into the Pod's status, so the guest must not reach it.
PRIVATE_FOLDER = f"{GUEST_PATH}/closed"
CHANNEL_MB, READER_MB = 48, 512
# As on one machine, CPU is overcommitted and memory is not.
CPUS_PER_CPU_REQUESTED = 8
TEMPORARY_POD_SECONDS = 3600


def name_of(session: str) -> str:
    """The name of its Pod and its first claim. Every generation has the same, so two cannot exist at once."""
    return f"stockade-{session}"


def command(function: Callable[..., object], *arguments: object) -> list[str]:
    name = function.__name__
    program = (
        f"import sys; sys.path.append({GUEST_PATH!r}); "
        f"from {function.__module__} import {name}; {name}(*sys.argv[1:])"
    )
    return [*PYTHON_ARGV, "-c", program, *map(str, arguments)]


def _container(
    name: str, image: str, argv: list[str], mounts: list[Json], cpus: float, memory_mb: int
) -> Json:
    limits = {"cpu": f"{round(cpus * 1000)}m", "memory": f"{memory_mb}Mi", "ephemeral-storage": "64Mi"}
    requested_cpu = round(cpus * 1000 / CPUS_PER_CPU_REQUESTED) if name == "sandbox" else 5
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": argv,
        "workingDir": "/",
        "volumeMounts": mounts,
        "terminationMessagePath": f"{PRIVATE_FOLDER}/message",
        "resources": {"limits": limits, "requests": limits | {"cpu": f"{requested_cpu}m"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _mount(volume: str, path: str, **more: object) -> Json:
    return {"name": volume, "mountPath": path, **more}


def _claimed(claim: str, *, read_only: bool, name: str = "files") -> Json:
    return {"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}}


@dataclass(frozen=True)
class Manifests:
    settings: Settings
    runtime_class: str
    # An image of nothing but the agent's files.
    tools: str

    def _pod(self, name: str, labels: Json, **spec: object) -> Json:
        secret = self.settings.pull_secret
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": labels},
            "spec": {
                "runtimeClassName": self.runtime_class,
                "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": own_architecture()},
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": False,
                "enableServiceLinks": False,
                "imagePullSecrets": [{"name": secret}] if secret else [],
                "hostname": "sandbox",
                # Otherwise the guest would be shown the cluster's name servers and domains.
                "dnsPolicy": "None",
                "dnsConfig": {"nameservers": ["127.0.0.1"]},
                "securityContext": {
                    "runAsNonRoot": True,
                    **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), USER_ID),
                    # Otherwise each start would make every file writable by its group, ~/.ssh too.
                    "fsGroupChangePolicy": "OnRootMismatch",
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                **spec,
            },
        }

    def _temporary_pod(self, role: str, container: Json, labels: Json, **spec: object) -> Json:
        name = f"stockade-{role}-{secrets.token_hex(6)}"
        return self._pod(
            name,
            {ROLE: role, **labels},
            containers=[container],
            activeDeadlineSeconds=TEMPORARY_POD_SECONDS,
            **spec,
        )

    def sandbox(self, session: str, claim: str, spec: Spec, image: str, *, is_first: bool) -> Json:
        memory_mb = spec.limits.memory_mb
        # Their files count as memory, so together they leave some for programs.
        scratch = {
            "tmp": ("/tmp", min(memory_mb // 2, spec.limits.disk_mb)),
            "var-tmp": ("/var/tmp", memory_mb // 8),
            "shm": ("/dev/shm", memory_mb // 4),
            "run": ("/run/stockade", 32),
        }
        mounts = [
            *(_mount("files", path, subPath=name) for name, path in DURABLE_FOLDERS.items()),
            _mount("files", "/input", subPath="input", readOnly=True),
            *(_mount(name, path) for name, (path, _) in scratch.items()),
        ]
        of_channel = [_mount("files", "/input", subPath="input"), _mount("attach", pod.ATTACH_FOLDER)]
        sizes = {name: size for name, (_, size) in scratch.items()} | {"attach": 1}
        max_mb = host_memory_mb(memory_mb, max(0, spec.overhead_mb - CHANNEL_MB))
        make_folders = command(pod_jobs.make_folders)
        first = _container("folders", self.tools, make_folders, [_mount("files", pod_jobs.VOLUME)], 1, max_mb)
        sandbox = _container("sandbox", image, command(pod.run_agent), mounts, spec.limits.cpus, max_mb)
        if spec.limits.gpus:
            for amounts in sandbox["resources"].values():
                amounts[gpu_resource(spec.driver, spec.options)] = str(spec.limits.gpus)
        else:
            # An image may set this to `all`, and NVIDIA's runtime would then give it the machine's GPUs.
            sandbox["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
        manifest = self._pod(
            name_of(session),
            {ROLE: "sandbox", SESSION: session},
            initContainers=[first] if is_first else [],
            containers=[
                _container("channel", self.tools, command(pod.carry), of_channel, 1, CHANNEL_MB),
                sandbox,
            ],
            volumes=[
                _claimed(claim, read_only=False),
                *(
                    {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": f"{size}Mi"}}
                    for name, size in sizes.items()
                ),
            ],
        )
        manifest["metadata"]["finalizers"] = [FINALIZER]
        return manifest

    def reader(self, session: str, claim: str) -> Json:
        mounts = [_mount("files", f"{pod_jobs.VOLUME}/output", subPath="output", readOnly=True)]
        container = _container("reader", self.tools, command(pod_jobs.wait), mounts, 1, READER_MB)
        # The room that its sandbox has just left must be enough.
        container["resources"]["requests"]["memory"] = "128Mi"
        return self._temporary_pod(
            "reader", container, {SESSION: session}, volumes=[_claimed(claim, read_only=True)]
        )

    def copier(self, owner: str, source: str, target: str) -> Json:
        mounts = [_mount("source", pod_jobs.SOURCE), _mount("files", pod_jobs.VOLUME)]
        container = _container("copier", self.tools, command(pod_jobs.copy_folders), mounts, 1, READER_MB)
        container["resources"]["requests"]["memory"] = "128Mi"
        # The source is writable, since without privilege an unreadable file is read by changing its mode.
        volumes = [_claimed(source, read_only=False, name="source"), _claimed(target, read_only=False)]
        return self._temporary_pod("copier", container, {SESSION: owner}, volumes=volumes)

    def probe_pod(self, role: str, expected: int) -> Json:
        argv = command(pod_jobs.probe, *self.settings.canary, expected)
        return self._temporary_pod(role, _container("probe", self.tools, argv, [], 1, 2 * CHANNEL_MB), {})


def claim(settings: Settings, owner: str, name: str, size_mb: int) -> Json:
    chosen = {"storageClassName": settings.storage_class} if settings.storage_class else {}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "labels": {SESSION: owner}},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": f"{size_mb}Mi"}},
            **chosen,
        },
    }
