"""A data folder and a backup that the first release wrote, opened by this one on a later build of gVisor."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import builds
from tests.backup.test_round_trip import restore_into, seen_from
from tests.checkpoints.support import fork
from tests.client import Session, eventually, refusal
from tests.content.support import upload, zip_of
from tests.kernels import install_in
from tests.pages.support import Visitors, follow, headless_chromium, press, says
from tests.stack import Stack
from tests.upgrade.release import running_release
from tests.work.test_file_names import check_names_are_exact

pytestmark = pytest.mark.timeout(600)

# With 64 MB, each of the two allowances is more than half full.
INSTALL = """
x=kept; dd if=/dev/urandom of=data bs=1M count=35 status=none; echo scratch > /tmp/file
sudo sh -ec 'mkdir -m 750 /opt/tool; cp data /opt/tool/big; ln /opt/tool/big /opt/tool/twin; chown -R 7:8 /opt/tool
ln -s big /opt/tool/link; echo edited >> /etc/debian_version; rm -r /usr/bin/wget /etc/vim; chmod 700 /usr/bin/less'
"""
LOOK = """sudo sh -c 'cmp data /opt/tool/link && stat -c "%u:%g %a %h" /opt/tool/big /usr/bin/less; stat -c %a /opt/tool
tail -1 /etc/debian_version; ls -d /usr/bin/wget /etc/vim /.stockade-* /home/user/.stockade-* 2>/dev/null'; true"""
INSTALLED = "7:8 644 2\n0:0 700 1\n750\nedited"


def prepared(operator, **fields):
    session = operator.session(limits={"disk_mb": 64}, **fields)
    session.sh(INSTALL, shell="s")
    return session


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    folder, stack = (
        tmp_path_factory.mktemp("upgrade"),
        Stack(RUNSC=builds.later(tmp_path_factory.mktemp("build"))),
    )
    with ExitStack() as running:
        running.push(stack)
        with running_release(stack, 1, folder) as operator:
            stack.start("--keep-running")
            made = {name: prepared(operator) for name in ("asleep", "unwoken", "moved", "running")}
            for name in ("asleep", "unwoken", "moved"):
                made[name].suspend()
            made["upload"] = upload(operator, zip_of({"app-main/a.txt": b"a"}), unpack=True)
            stack.cli("backup", "--without-store", str(folder / "backup.tar"))
            stack.stop()
        stack.start()
        yield SimpleNamespace(stack=stack, operator=operator, backup=folder / "backup.tar", **made)
        assert "Traceback" not in stack.log
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", ["asleep", "running"])
def test_a_copy_has_the_packages_that_are_only_in_its_sources_memory(upgraded, name):
    session = getattr(upgraded, name)
    response = session.request("POST", "/checkpoints", json={"memory": False})
    assert (response.status_code, "release 0.1.0" in response.json()["detail"]) == (409, True)
    reader = session.start("read line; echo got $line", stdin=True) if name == "running" else None
    (copy,) = fork(session)
    if reader:
        (copied,) = copy.ok("GET", "/commands")["items"]
        for each, command in ((session, reader), (copy, copied)):
            each.ok("POST", f"/commands/{command['id']}/stdin", text=f"{each.id}\n")
            assert each.wait(command)["stdout"] == f"got {each.id}\n"
    assert copy.sh(f"echo $x; {LOOK}", shell="s") == f"kept\n{INSTALLED}"
    copy.ok("DELETE")


@pytest.mark.parametrize("name", ["asleep", "running"])
def test_a_session_goes_on_with_its_memory_and_keeps_its_packages_through_a_restart(upgraded, name):
    session = getattr(upgraded, name)
    session.ok("PATCH", limits={"memory_mb": 1100})
    for _ in range(2):
        assert session.sh("echo $x; cat /tmp/file", shell="s") == "kept\nscratch"
        assert session.sh(LOOK) == INSTALLED
        assert session.suspend()["kept"] == "snapshot"
    assert session.get()["runtime_build"] == builds.debians().digest

    check_names_are_exact(session)
    session.run("exit", shell="s")
    assert [notice["kind"] for notice in session.run("true", shell="s")["notices"]] == ["shell_reset"]
    assert (
        refusal(session.request("POST", "/commands", json={"command": "#" * 300_000}))[1] == "agent_too_old"
    )

    assert session.suspend(memory=False)["kept"] == "files"
    assert session.sh(LOOK) == INSTALLED
    now = session.get()
    assert (now["limits"]["disk_mb"], now["runtime_build"] != builds.debians().digest) == (128, True)
    session.sh("dd if=/dev/zero of=more bs=1M count=25 2>&1")


@pytest.mark.soak
def test_an_old_agent_runs_code(upgraded):
    (copy,) = fork(upgraded.asleep)
    copy.sh("rm data")
    install_in(copy)
    assert copy.execute("x = 6 * 7; import time; time.sleep(600)", timeout_seconds=15)["state"] == "timed_out"
    assert copy.execute("x")["results"][0]["text"] == "42"
    copy.ok("DELETE", "/kernels/default")
    copy.ok("DELETE")


def test_an_upload_still_names_the_folder_that_was_stripped(upgraded):
    now = upgraded.operator.ok("GET", f"/uploads/{upgraded.upload['id']}")
    assert now["files"][0].pop("target") is None
    assert (now, now["stripped_folder"]) == (upgraded.upload, "app-main")


def test_packages_that_are_only_in_a_snapshot_outlast_a_revocation_and_a_restart(upgraded):
    session, build = upgraded.unwoken, f"/runtime-builds/{builds.debians().digest}"
    upgraded.operator.ok("PATCH", build, revoked=True)
    try:
        for path, body in (("/resume", {}), ("/suspend", {"memory": False})):
            assert refusal(session.request("POST", path, json=body)) == (403, "runtime_revoked")
    finally:
        upgraded.operator.ok("PATCH", build, revoked=False)
    assert session.suspend(memory=False)["kept"] == "files"
    assert session.sh(LOOK) == INSTALLED


@pytest.mark.soak
def test_the_operator_is_told_whose_memory_a_move_costs(upgraded):
    operator, session = upgraded.operator, upgraded.moved
    current = operator.session()

    def outdated():
        return {each["id"] for each in operator.ok("GET", "/outdated-sessions")["items"]}

    before = outdated()
    assert (session.id in before, current.id in before) == (True, False)
    member = upgraded.stack.member(upgraded.stack.tenant(), role="manager")
    assert member.get("/outdated-sessions").status_code == 403
    assert member.post("/outdated-sessions/move", json={"sessions": [session.id]}).status_code == 403

    assert operator.ok("POST", "/outdated-sessions/move", sessions=[current.id]) == {"sessions": []}
    with headless_chromium() as browser, Visitors(browser) as visitors:
        page = visitors.new(upgraded.stack.url)
        page.goto(upgraded.stack.cli("login-link", "operator"))
        page.goto("/admin/images")
        follow(page, "Review and move")
        says(page, "loses its memory")
        for other in before - {session.id}:
            page.locator(f"input[value='{other}']").uncheck()
        press(page, "Move selected sessions")
        says(page, "1 session is being moved")
    session.until(60, state="suspended", reason="build_changed", kept="files")
    assert outdated() == before - {session.id}
    after = session.run(LOOK)
    assert (after["stdout"].strip(), "later build" in after["notices"][0]["detail"]) == (INSTALLED, True)
    assert session.get()["runtime_build"] == current.get()["runtime_build"]
    assert current.get()["generation"] == 1


def test_its_backup_is_restored(upgraded):
    with restore_into(Stack(), upgraded.backup) as copy:
        session = Session(seen_from(copy, upgraded.operator), upgraded.asleep.id)
        assert session.sh(f"echo $x; {LOOK}", shell="s") == f"kept\n{INSTALLED}"


@pytest.mark.soak
def test_a_microvm_wakes_keeps_its_packages_and_grows(tmp_path):
    stack = Stack(RUNTIMES="microvm", MICROVM_EMULATION=1, AGENT_TIMEOUT_SECONDS=120)
    with ExitStack() as running:
        running.push(stack)
        with running_release(stack, 1, tmp_path) as operator:
            stack.start()
            # Twice this needs a second block of group descriptors.
            session = operator.session(limits={"disk_mb": 10240}, wait_seconds=100)
            session.sh(INSTALL, shell="s")
            stack.stop()
        stack.start()
        for _ in range(2):
            assert session.sh(f"echo $x; {LOOK}", shell="s") == f"kept\n{INSTALLED}"
            session.suspend(wait_seconds=100)
        session.ok("POST", "/suspend", memory=False, wait_seconds=100)
        eventually(lambda: session.get()["kept"] == "files", 300)
        assert session.sh(LOOK) == INSTALLED
        assert int(session.sh("df --output=size -BG / | tr -dc 0-9")) >= 19
        # Each of these folders goes to another group, some of them past the first 128.
        spread = "for n in $(seq 400); do mkdir /output/$n; echo $n > /output/$n/f; done"
        session.sh(
            f'python3 -c \'import fcntl, os; fcntl.ioctl(os.open("/output", 0), 0x40086602, (0xa0000).to_bytes(8, "little"))\'; {spread}'
        )
        assert int(session.sh("stat -c %i /output/*/f | sort -n | tail -1")) > 128 * 16384
        assert session.publish()["skipped"] == []
        assert len(operator.ok("GET", "/artifacts?limit=500")["items"]) == 400
