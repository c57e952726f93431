"""The whole of it on a real cluster of two machines: PostgreSQL, Redis, a bucket, and the node by TLS."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from tests.capacity.support import queued, usage
from tests.client import Session, eventually, refusal
from tests.cluster.cluster import NAMESPACE, name_of
from tests.cluster.fixtures import beside
from tests.egress.support import BEARER, CURL, SECRET, add_credential
from tests.operations.proxy import Proxy
from tests.pages.conftest import chromium  # noqa: F401
from tests.pages.support import enter, shows
from tests.scale.services import ObjectStore, Postgres, Redis
from tests.scale.spread import Spread
from tests.servers import Server
from tests.work.listening import ports, serve

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]

SMALL = {"memory_mb": 256, "disk_mb": 256}
COUNTER = "(while :; do echo $((++n)) >> /output/count; sleep 0.1; done) >/dev/null 2>&1 &"


@pytest.fixture(scope="module")
def installation(cluster):
    with beside(cluster), Postgres() as postgres, Redis() as redis, ObjectStore() as bucket:
        proxy = Proxy()
        settings = {"RUNTIMES": "kubernetes", "AGENT_TIMEOUT_SECONDS": 8, "PUBLIC_URL": proxy.url}
        with Spread(
            postgres, redis, STORAGE_URL=bucket.url("blobs"), **settings, **cluster.settings()
        ) as running:
            running.proxy, running.bucket = proxy, bucket
            yield running


def start(owner, **fields):
    made = owner.ok("POST", "/sessions", **{"limits": SMALL, "wait_seconds": 100} | fields)
    assert made["state"] == "running", made
    return Session(owner, made["id"])


def one_on_each(cluster, owner, **fields):
    sessions = []
    for machine, other in zip(cluster.machines, reversed(cluster.machines), strict=True):
        with cluster.cordoned(other):
            sessions.append(start(owner, **fields))
        assert cluster.machine_of(sessions[-1]) is machine
    return sessions


def class_of(client, name):
    return next(each for each in client.ok("GET", "/runtime-classes")["items"] if each["name"] == name)


def once_checked(client, name):
    eventually(lambda: "being checked" not in (class_of(client, name)["unavailable"] or ""), 90)
    return class_of(client, name)


def test_sessions_on_both_machines_have_a_terminal_the_gateway_and_publication(stack, cluster):
    owner = stack.member(stack.tenant(self_review=True), "manager")
    offered = class_of(owner, "kubernetes")
    assert (offered["keeps"], offered["unenforced"]) == ("files", ["disk_mb", "processes"])
    upload = owner.post("/uploads?name=given.bin", content=(given := bytes(range(256)) * 20_000)).json()["id"]
    with Server() as api:
        stack.allow(owner.tenant, api)
        add_credential(owner, api)
        sessions = one_on_each(cluster, owner, credentials=["key"], inputs=[upload])
        for session in sessions:
            assert SECRET not in session.sh(f"env; {CURL} {api.url}/")
        assert api.authorizations() == [BEARER, BEARER]

    for session in sessions:
        terminal = session.terminal()
        terminal.type("cp /input/given.bin /output; ln -s /etc/passwd /output/link; echo is $((6 * 7))\r")
        terminal.shows("is 42")
        session.sh("git init -q .; git status; echo x > /output/closed; chmod 0 /output/closed; touch ~/kept")
        publication = session.publish()
        skipped = {each["path"]: each["reason"] for each in publication["skipped"]}
        assert skipped == {"link": "symlink", "closed": "unreadable"}
        (artifact,) = publication["artifacts"]
        owner.review("approve", artifact).raise_for_status()
        assert owner.get(f"/artifacts/{artifact['id']}/content").content == given
        assert any(key.endswith(artifact["sha256"]) for key in stack.bucket.keys("blobs"))

        assert session.get().items() >= {"state": "suspended", "reason": "published", "kept": "files"}.items()
        assert (cluster.pod_of(session), terminal.get()["state"]) == (None, "lost")
        assert session.sh("ls ~/kept; wc -c < /input/given.bin") == f"/home/user/kept\n{len(given)}"
        assert session.suspend()["kept"] == "files"
        assert cluster.volume_of(session).exists()
        assert (session.ok("DELETE")["state"], cluster.volume_of(session)) == ("ended", None)
    eventually(lambda: not cluster.pods("reader"))


def test_a_pod_is_confined_and_nothing_reaches_its_log_or_its_status(stack, cluster):
    name = stack.runtime_class("kubernetes", options={"runtime_class": "other"})
    owner = stack.member(stack.tenant(runtime_classes=[name]))
    assert once_checked(owner, name)["unavailable"] is None
    session = start(owner, limits=SMALL | {"cpus": 0.5})
    pod = cluster.pod_of(session)
    assert pod["spec"]["runtimeClassName"] == "other"
    assert (
        session.sh("cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us || cut -d' ' -f1 /sys/fs/cgroup/cpu.max")
        == "50000"
    )
    status = session.sh("grep -E '^(Uid|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2")
    assert status.split() == ["1000", "0000000000000000", "1", "2"]
    assert session.sh("ls /var/run/secrets 2>/dev/null; env | grep -c KUBERNETES; true") == "0"
    for port in (7444, 6443, 5000):
        assert session.run(f"timeout 1 bash -c '</dev/tcp/{cluster.address}/{port}'")["exit_code"] == 124

    hog = session.run("python3 -c 'held = [b\"x\" * 2**20 * (n % 2 + 1) for n in range(4096)]'")
    assert (hog["exit_code"], hog["reason"]) == (137, "out_of_memory")
    assert session.sh("seq 500000 | tail -1; kill -KILL -1; true") == "500000"
    outlets = [
        "/proc/1/fd/1",
        "/proc/1/fd/2",
        "/dev/termination-log",
        pod["spec"]["containers"][1]["terminationMessagePath"],
    ]
    for outlet in outlets:
        assert session.run(f"echo leak > {outlet}")["exit_code"] == 1
    for container in ("sandbox", "channel"):
        assert cluster.kubectl("logs", "-n", NAMESPACE, name_of(session), "-c", container) == ""


def test_work_keeps_a_session_awake_and_idleness_frees_its_pod(owner, cluster):
    session = start(owner)
    session.sh("timeout 12 sh -c 'while :; do :; done' >/dev/null 2>&1 &")
    session.ok("PATCH", idle_seconds=4)
    assert session.until(awake_because=["cpu"])["memory_bytes"] > 2**20
    serve(session, "127.0.0.1:3000")
    assert ports(session) == {3000: "python3 echo.py 127.0.0.1:3000"}
    session.until(90, state="suspended", reason="idle", kept="files")
    assert cluster.pod_of(session) is None


def test_a_job_runs_and_publishes(owner):
    job = owner.ok(
        "POST", "/jobs", steps=[{"command": "echo made > /output/file"}], limits=SMALL, wait_seconds=100
    )
    assert (job["state"], [each["path"] for each in job["publication"]["artifacts"]]) == (
        "succeeded",
        ["file"],
    )


@pytest.mark.parametrize("restarted", ["node", "API server", "kubelet"])
def test_the_channel_survives_a_restart(stack, owner, cluster, restarted):
    session = start(owner)
    session.sh("x=kept", shell="main")
    command = session.start("for n in $(seq 0 99); do seq ${n}001 ${n}999; sleep 0.05; done")
    if restarted == "node":
        stack.kill("node")
    else:
        with (
            cluster.api_server_stopped()
            if restarted == "API server"
            else cluster.machine_of(session).kubelet_stopped()
        ):
            pass
    assert session.wait(command)["exit_code"] == 0
    output = session.request("GET", f"/commands/{command['id']}/output").text
    assert output.split() == [str(number) for number in range(1, 100_000) if number % 1000]
    assert session.run("echo $x", shell="main").items() >= {"stdout": "kept\n", "generation": 1}.items()
    eventually(stack.is_ready, 90)


def test_a_pod_that_is_evicted_leaves_the_files(owner, cluster):
    session = start(owner)
    session.sh("echo durable > file")
    cluster.kubectl("delete", "pod", "-n", NAMESPACE, name_of(session), "--wait=false")
    session.until(60, state="suspended", kept="files")
    assert session.sh("cat file") == "durable"


def test_an_unschedulable_pod_shows_as_queued_until_there_is_a_machine(stack, owner, cluster):
    sleeper = start(owner)
    sleeper.suspend()
    with cluster.cordoned(*cluster.machines):
        new, left, deleted = (
            Session(owner, owner.ok("POST", "/sessions", limits=SMALL, wait_seconds=0)["id"])
            for _ in range(3)
        )
        sleeper.ok("POST", "/resume", wait_seconds=0)
        for session in (new, left, deleted, sleeper):
            shown = session.until(state="queued", reason="unschedulable", waiting_for="machine")
            assert "2 node(s) were unschedulable" in shown["reason_detail"]
        assert sorted(
            each["queue_position"] for each in owner.ok("GET", "/sessions?state=queued")["items"]
        ) == [1, 2, 3, 4]
        assert left.suspend()["reason"] == "requested"
        assert deleted.ok("DELETE")["state"] == "ended"
        assert (cluster.pod_of(left), cluster.pod_of(deleted)) == (None, None)
        waiting_pod = cluster.pod_of(new)["metadata"]["uid"]
    assert (
        new.until(90, state="running")["generation"],
        sleeper.until(90, state="running")["generation"],
    ) == (1, 2)
    assert cluster.pod_of(new)["metadata"]["uid"] == waiting_pod
    assert new.sh("echo here") == left.sh("echo here") == "here"


def test_no_session_starts_while_a_policy_is_missing_or_not_enforced(stack, owner, cluster):
    def failure():
        reply = owner.post("/sessions", json={"limits": SMALL, "wait_seconds": 100}).json()
        assert reply.get("state") != "running"
        return reply.get("reason_detail") or reply["detail"]

    # The canary has passed, so only the Pod's own probe can tell.
    with cluster.enforcer.lapsed(*cluster.machines):
        assert "does not enforce" in failure()
        stack.operator.ok(
            "POST", "/runtime-classes", name="late", driver="kubernetes", options={"runtime_class": "late"}
        )
        cluster.create("/apis/node.k8s.io/v1/runtimeclasses", metadata={"name": "late"}, handler="runc")
        eventually(lambda: "does not enforce" in class_of(stack.operator, "late")["unavailable"], 90)
    eventually(lambda: class_of(stack.operator, "late")["unavailable"] is None, 90)

    opening = {"podSelector": {}, "egress": [{"ports": [{"port": 53}]}]}
    policies = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
    cluster.create(policies, metadata={"name": "dns"}, spec=opening)
    try:
        assert "NetworkPolicy dns" in failure()
    finally:
        cluster.admin.delete(f"{policies}/dns")
    eventually(lambda: class_of(owner, "kubernetes")["unavailable"] is None, 90)
    assert start(owner).sh("echo here") == "here"


def test_a_canary_that_nothing_could_reach_proves_nothing(stack, cluster):
    path = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
    control = cluster.admin.get(f"{path}/control").json()["spec"]
    name = stack.runtime_class("kubernetes", options={"runtime_class": "unproven"})
    cluster.admin.delete(f"{path}/control")
    try:
        assert "no RuntimeClass named unproven" in once_checked(stack.operator, name)["unavailable"]
        cluster.create("/apis/node.k8s.io/v1/runtimeclasses", metadata={"name": "unproven"}, handler="runc")
        eventually(lambda: "proves nothing" in class_of(stack.operator, name)["unavailable"], 90)
    finally:
        cluster.create(path, metadata={"name": "control"}, spec=control)
        stack.operator.ok("DELETE", f"/runtime-classes/{name}")


def test_with_a_kubelet_stopped_nothing_is_freed_or_published(stack, cluster):
    owner = stack.member(stack.tenant(quota={"max_running": 2}))
    lost, sound = one_on_each(cluster, owner)
    lost.sh(COUNTER)
    sound.ok("PUT", "/hold", seconds=600)
    count, operator = cluster.volume_of(lost) / "output/count", Session(stack.operator, lost.id)
    with cluster.machines[0].kubelet_stopped():
        asked = lost.ok("POST", "/publications", wait_seconds=0)
        lost.until(120, state="quarantined", reason="stop_unconfirmed")
        publication = owner.ok("GET", f"/publications/{asked['id']}?wait_seconds=100")
        assert (publication["state"], publication["artifacts"]) == ("quarantined", [])
        waiting = queued(owner, limits=SMALL)

        # Not even when someone makes the Pod vanish.
        cluster.kubectl("delete", "pod", "-n", NAMESPACE, name_of(lost), "--force", "--wait=false")
        assert operator.ok("POST", "/confirm-stop", wait_seconds=100)["state"] == "quarantined"
        for path in ("/publications", "/resume"):
            assert refusal(lost.request("POST", path)) == (409, "session_quarantined")
        assert usage(stack, owner).items() >= {"running": 2, "quarantined": 1, "queued": 1}.items()
        size = count.stat().st_size
        eventually(lambda: count.stat().st_size > size)
        assert sound.sh("echo here") == "here"
    cluster.wait_until_ready()
    eventually(lambda: operator.ok("POST", "/confirm-stop", wait_seconds=100)["state"] == "suspended", 120)
    waiting.until(90, state="running")
    assert lost.publish()["artifacts"][0]["size"] == count.stat().st_size


def test_a_pod_that_vanished_unconfirmed_is_freed_only_on_the_operators_word(stack, owner, cluster):
    session = start(owner)
    operator, uid = Session(stack.operator, session.id), cluster.pod_of(session)["metadata"]["uid"]
    cluster.kubectl(
        "patch",
        "pod",
        "-n",
        NAMESPACE,
        name_of(session),
        "-p",
        json.dumps({"metadata": {"finalizers": None}}),
    )
    cluster.kubectl("delete", "pod", "-n", NAMESPACE, name_of(session), "--force")
    session.until(90, state="quarantined")
    assert operator.ok("POST", "/confirm-stop")["state"] == "quarantined"
    advice = stack.log.rpartition("run: kubectl ")[2].splitlines()[0].split()
    assert advice[-1] == f"stockade/fenced={uid}"
    cluster.kubectl(*advice)
    assert operator.ok("POST", "/confirm-stop")["state"] == "suspended"
    assert session.sh("echo here") == "here"


def test_viewers_reconnect_when_one_of_two_web_processes_is_killed_under_load(stack, cluster, chromium):  # noqa: F811
    owner, proxy = stack.operator, stack.proxy
    tenant = stack.member(stack.tenant())
    sessions = one_on_each(cluster, tenant)
    terminals = [session.terminal() for session in sessions]
    stopping, progress = threading.Event(), SimpleNamespace(answered=0, cut=0)

    def load(session, lane):
        """As a harness does: it sends a request again, under the same key, until it is answered."""
        client, number = proxy.like(tenant), 0
        while not stopping.is_set():
            body = {"command": f"sleep 0.2; echo {number} >> lane-{lane}"}
            with suppress(httpx.TransportError):
                reply = client.post(
                    f"{session.path}/commands", json=body, headers={"Idempotency-Key": f"{lane} {number}"}
                )
                if reply.is_success and reply.json()["exit_code"] == 0:
                    number, progress.answered = number + 1, progress.answered + 1
                    continue
            progress.cut += 1
            stopping.wait(0.1)
        return number

    with ExitStack() as running:
        doomed = running.enter_context(stack.another("web"))
        running.enter_context(proxy.in_front_of(stack, preferred=doomed))
        browser = running.enter_context(chromium.new_context(base_url=proxy.url, ignore_https_errors=True))
        browser.new_page().goto(stack.cli("login-link", owner.username))
        pages, sockets = [browser.new_page() for _ in sessions], []
        for page, session in zip(pages, sessions, strict=True):
            page.on("websocket", sockets.append)
            page.goto(session.path)
            shows(page, "/workspace")
            enter(page, "x=$((6 * 7)); echo before $x")
            shows(page, "before 42")

        threads = running.enter_context(ThreadPoolExecutor(6))
        running.callback(stopping.set)
        lanes = [(sessions[lane % 2], lane) for lane in range(6)]
        loads = [threads.submit(load, *each) for each in lanes]
        eventually(lambda: progress.answered > 30)
        doomed.kill()
        then = progress.answered
        for page, terminal in zip(pages, terminals, strict=True):
            terminal.type("echo meanwhile $x\r")
            shows(page, "meanwhile 42")
            enter(page, "echo after $x")
            shows(page, "after 42")
            expect(page.locator(".xterm-rows")).to_contain_text("before 42")
        eventually(lambda: progress.answered > then + 30)
        stopping.set()
        assert (len(sockets) >= 4, progress.cut > 0) == (True, True)
        for (session, lane), done in zip(lanes, loads, strict=True):
            expected = [str(number) for number in range(done.result())]
            assert session.sh(f"cat lane-{lane}").split() == expected


def test_checkpoints_rollback_and_forks_have_files_only_and_leave_no_claim(stack, cluster):
    def claims():
        return {
            each["metadata"]["name"]
            for each in cluster.items(path)
            if "deletionTimestamp" not in each["metadata"]
        }

    path = f"/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims"
    owner, before = stack.member(stack.tenant()), claims()
    upload = owner.post("/uploads?name=given", content=b"given").json()["id"]
    session = start(owner, inputs=[upload])
    session.sh("echo saved > file")
    saved = session.ok("POST", "/checkpoints")
    assert (saved["memory"], session.get()["state"]) == (False, "suspended")
    session.sh("echo later > file")
    (copy,) = session.ok("POST", "/forks", wait_seconds=0)["items"]
    session.ok("POST", "/rollback", checkpoint=saved["id"], wait_seconds=0)
    for each, content in ((session, "saved"), (Session(owner, copy["id"]), "later")):
        each.until(120, state="running")
        assert each.sh("cat file /input/given").split() == [content, "given"]
        each.ok("DELETE")
    eventually(lambda: claims() <= before, 120)
