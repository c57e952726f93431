import hashlib
import io
import os
import subprocess
import sys
import zipfile

from tests.client import Session, eventually, refusal
from tests.egress.support import BEARER, CURL, add_credential
from tests.servers import Handler, Server
from tests.stack import ROOT, Stack


def run_job(client, *steps, **fields):
    steps = [{"command": step} if isinstance(step, str) else step for step in steps]
    return client.ok("POST", "/jobs", steps=steps, **{"wait_seconds": 100} | fields)


def upload(client, name, content):
    return client.post("/uploads", params={"name": name}, content=content).raise_for_status().json()["id"]


def test_input_is_a_read_only_copy_for_that_session(stack, owner):
    data, other = upload(owner, "data.csv", b"1,2\n"), upload(owner, "other.csv", b"3\n")
    session = owner.session(inputs=[data, other])
    assert session.run("sudo sh -c 'echo x > /input/data.csv || touch /input/new'")["exit_code"] != 0
    owner.ok("DELETE", f"/uploads/{data}")
    for memory in (True, False):
        session.suspend(memory=memory)
        assert session.sh("cat /input/*") == "1,2\n3"
    assert owner.session().sh("ls -A /input") == ""
    assert (
        "Two of the uploads have other.csv"
        in owner.post("/sessions", json={"inputs": [other, upload(owner, "other.csv", b"")]}).text
    )
    for stranger in (stack.member(owner.tenant), stack.member(stack.tenant(), "manager")):
        assert stranger.post("/sessions", json={"inputs": [other]}).json()["field"] == "inputs"


def test_each_step_has_its_own_egress_and_credentials_and_leaves_no_process(stack, owner):
    with Server() as api:
        stack.allow(owner.tenant, api)
        add_credential(owner, api)
        job = run_job(
            owner,
            {
                "command": f"{CURL} {api.url}; setsid sleep 600 &",
                "credentials": ["key"],
                "name": "With the key",
            },
            f"{CURL} {api.url}; pgrep sleep; true",
            {"command": f"{CURL} {api.url} 2>/dev/null; echo done > /output/result", "egress": []},
        )
        assert [seen == BEARER for seen in api.authorizations()] == [True, False]
    assert job["state"] == "succeeded"
    assert [(step["stdout"], step["denied_hosts"]) for step in job["steps"]] == [
        ("ok", []),
        ("ok", []),
        ("", [api.host]),
    ]
    assert [artifact["path"] for artifact in job["publication"]["artifacts"]] == ["result"]
    Session(owner, job["session"]).until(state="ended", reason="job_succeeded")
    assert owner.ok("GET", f"/jobs/{job['id']}") == owner.ok("DELETE", f"/jobs/{job['id']}") == job


def test_a_failed_step_or_the_deadline_publishes_nothing(owner):
    failed = run_job(owner, "touch /output/a; echo why >&2; exit 3", "echo never")
    assert (failed["state"], failed["reason_detail"], failed["publication"]) == (
        "failed",
        "Step 1 exited with 3.",
        None,
    )
    assert [(step["state"], step["stderr"]) for step in failed["steps"]] == [
        ("exited", "why\n"),
        ("skipped", ""),
    ]
    late = run_job(owner, "touch /output/a; sleep 600", timeout_seconds=3)
    assert (late["state"], late["reason"]) == ("failed", "timed_out")
    for job in (failed, late):
        Session(owner, job["session"]).until(state="ended")
    assert owner.ok("GET", "/artifacts")["items"] == []


def test_cancelling_stops_it_and_withdraws_its_lease(stack, owner):
    with Server() as api:
        stack.allow(owner.tenant, api)
        job = run_job(owner, f"touch /output/a; curl -sN {api.url}/drip", wait_seconds=0)
        eventually(lambda: owner.ok("GET", f"/jobs/{job['id']}")["steps"][0]["stdout"])
        cancelled = owner.ok("DELETE", f"/jobs/{job['id']}")
        assert api.hung_up.wait(10)
    assert (cancelled["state"], cancelled["publication"], stack.host_traces(job["session"])) == (
        "cancelled",
        None,
        [],
    )
    assert cancelled["steps"][0]["stdout"].startswith("drip\n")
    assert owner.ok("GET", "/artifacts")["items"] == []


def test_the_worker_runs_each_step_once_through_kills(stack, owner):
    steps = [f"echo {number} >> /output/order; sleep 1" for number in (1, 2, 3)]
    job = run_job(owner, *steps, inputs=[upload(owner, "a", b"a")], wait_seconds=0)
    for victim in ("web", "worker"):
        stack.kill(victim)
    done = eventually(lambda: (now := owner.ok("GET", f"/jobs/{job['id']}"))["finished_at"] and now, 90)
    assert (done["state"], done["publication"]["artifacts"][0]["size"]) == ("succeeded", 6)


def test_a_bad_step_is_named_before_anything_runs(owner):
    for steps, field in [
        ([], "steps"),
        ([{"command": "true"}, {}], "steps.1.command"),
        ([{"command": "true", "credentials": ["missing"]}], "steps.0.credentials"),
        ([{"command": "true", "egress": ["example.com"]}], "steps.0.egress"),
        ([{"command": "true", "shell": "s"}], "steps.0.shell"),
    ]:
        assert owner.post("/jobs", json={"steps": steps}).json()["field"] == field
    assert owner.ok("GET", "/sessions")["items"] == owner.ok("GET", "/jobs")["items"] == []


class Index(Handler):
    """A package index whose one wheel stands in for the project's dependency."""

    def route_simple(self):
        self.reply(200, b'<a href="/files/tabulate-1-py3-none-any.whl">1</a>', Content_Type="text/html")

    def route_files(self):
        with zipfile.ZipFile(content := io.BytesIO(), "w") as wheel:
            wheel.writestr("tabulate.py", "tabulate = repr")
            wheel.writestr(
                "tabulate-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tabulate\nVersion: 1\n"
            )
            wheel.writestr("tabulate-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr("tabulate-1.dist-info/RECORD", "")
        self.reply(200, content.getvalue())


def test_the_reconciliation_example(tmp_path):
    with Server(Index, "mirror") as mirror:
        stack = Stack()
        stack.env |= {"PIP_INDEX_URL": f"{mirror.url}/simple", "PIP_CONFIG_FILE": os.devnull}
        with stack:
            tenant = stack.tenant("reviewed")
            owner, reviewer, outsider = (
                stack.member(tenant),
                stack.member(tenant, "reviewer"),
                stack.member(stack.tenant(), "manager"),
            )
            stack.operator.ok("POST", f"/egress-rules?tenant={tenant}", preset="packages", private=True)
            add_credential(owner, mirror)
            env = {"STOCKADE_URL": stack.url, "STOCKADE_TOKEN": owner.token}
            script = [sys.executable, ROOT / "examples/reconciliation/run.py"]
            with subprocess.Popen(
                script, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True
            ) as example:
                try:
                    (report,) = eventually(
                        lambda: example.poll() or reviewer.ok("GET", "/artifacts")["items"], 120
                    )
                    table = reviewer.ok("GET", f"/artifacts/{report['id']}/preview")
                    assert table["rows"] == [
                        ["rent", "2", "-1600.00"],
                        ["sales", "3", "2529.75"],
                        ["travel", "1", "-126.40"],
                    ]
                    assert report["findings"] == []
                    assert refusal(owner.get(f"/artifacts/{report['id']}/content")) == (403, "not_approved")
                    reviewer.review("approve", report).raise_for_status()
                    printed = example.communicate(timeout=60)[0]
                finally:
                    example.kill()
            assert "Not published: summary.txt (symlink)" in printed
            assert hashlib.sha256((tmp_path / "report.csv").read_bytes()).hexdigest() == report["sha256"]
            assert outsider.get(f"/artifacts/{report['id']}/content").status_code == 404

            (job,) = owner.ok("GET", "/jobs")["items"]
            install = owner.ok("GET", f"/jobs/{job['id']}")["steps"][0]
            assert "The hook found: []" in install["stdout"] + install["stderr"]
            (uploaded,) = owner.ok("GET", "/uploads")["items"]
            assert "build-backend" in owner.get(f"/uploads/{uploaded['id']}/preview?path=pyproject.toml").text
