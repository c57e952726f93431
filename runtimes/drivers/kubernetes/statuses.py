"""Interprets a Pod's status."""

from runtimes.drivers.kubernetes.api import Json

_FATAL_REASONS = (
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "CreateContainerError",
    "CreateContainerConfigError",
    "RunContainerError",
)


def states(pod: Json, kind: str) -> list[Json]:
    """Of its containers that are `running`, `waiting` or `terminated`. Only a kubelet writes these."""
    status = pod.get("status", {})
    found = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return [each["state"][kind] for each in found if kind in each.get("state", {})]


def _conditions(pod: Json, reason: str) -> list[Json]:
    return [each for each in pod.get("status", {}).get("conditions", ()) if each.get("reason") == reason]


def _has_ended(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def is_gone(pod: Json) -> bool:
    """Whether none of its processes runs, or ever will."""
    if not pod["spec"].get("nodeName"):
        # The API server gives no machine to a Pod that is being deleted.
        return "deletionTimestamp" in pod["metadata"]
    if not _has_ended(pod) or states(pod, "running"):
        return False
    # The control plane marks the Pods of a machine that it has given up as failed, knowing nothing of them.
    if _conditions(pod, "DeletionByPodGC"):
        return not states(pod, "waiting") and bool(states(pod, "terminated"))
    return True


def is_running(pod: Json) -> bool:
    return len(states(pod, "running")) == len(pod["spec"]["containers"]) and not states(pod, "waiting")


def why_unschedulable(pod: Json) -> str:
    if pod["spec"].get("nodeName") or "deletionTimestamp" in pod["metadata"]:
        return ""
    for condition in _conditions(pod, "Unschedulable"):
        # The rest is about other Pods that could not be evicted for it.
        cause = str(condition.get("message", "")).partition(" no new claims")[0].partition(" preemption:")[0]
        return f"Kubernetes has no machine for it: {cause[:400]}"
    return ""


def why_ended(pod: Json) -> str:
    """Why it does not run and never will; empty while it may."""
    if "deletionTimestamp" in pod["metadata"]:
        return "Its Pod was deleted."
    for state in states(pod, "waiting"):
        if state.get("reason") in _FATAL_REASONS:
            return f"Its Pod cannot start: {state['reason']}: {state.get('message', '')!s:.300}"
    for each in pod.get("status", {}).get("containerStatuses", ()):
        if ended := each.get("state", {}).get("terminated"):
            return (
                f"Its container {each['name']} ended: {ended.get('reason')} {ended.get('message', '')!s:.300}"
            )
    if _has_ended(pod):
        return f"Its Pod ended: {pod['status'].get('reason', '')} {pod['status'].get('message', '')!s:.300}"
    return ""


def ran_out_of_memory(pod: Json) -> bool:
    return any(state.get("reason") == "OOMKilled" for state in states(pod, "terminated"))
