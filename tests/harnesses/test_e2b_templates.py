"""Forks, snapshots and template builds, with the real SDK."""

import e2b
import httpx
import pytest
from e2b import Sandbox, Template

from tests.capacity.support import set_quota

pytestmark = pytest.mark.usefixtures("sdk")


def out(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def test_forks_keep_their_processes_and_queue(stack, owner):
    source = Sandbox.create(timeout=1000, metadata={"a": "b"}, envs={"A": "1"})
    reader = source.commands.run("read line; echo $line $A", background=True, stdin=True)
    set_quota(stack, owner, max_running=2)
    first, second, third = source.fork(count=3, timeout=500)
    assert third.kill()
    for word, copy in (("first", first), ("second", second)):
        info = copy.get_info()
        assert (info.metadata, 500 <= (info.end_at - info.started_at).total_seconds() < 600) == (
            {"a": "b"},
            True,
        )
        copy.commands.run(f"echo {word} >> log")
        followed = copy.commands.connect(reader.pid)
        copy.commands.send_stdin(reader.pid, f"{word}\n")
        assert (followed.wait().stdout, copy.files.read("log")) == (f"{word} 1\n", f"{word}\n")
        copy.kill()
    assert [each.pid for each in source.commands.list()] == [reader.pid]
    set_quota(stack, owner, max_sessions=2)
    with pytest.raises(e2b.RateLimitException):
        source.fork(count=2)


def test_snapshots_outlive_their_sandbox_and_are_their_makers_own(stack, owner):
    source = Sandbox.create()
    source.commands.run("echo kept > file; sleep 600 >/dev/null 2>&1 &")
    whole, plain = source.create_snapshot(), source.create_snapshot("plain", mode="filesystem")
    assert source.list_snapshots().next_items() == [plain, whole]
    assert Sandbox.list_snapshots(name="plain").next_items() == [plain]
    source.kill()
    for snapshot, seen, kept in ((whole, "kept\n1", None), (plain, "kept\n0", "files")):
        copy = Sandbox.create(snapshot.snapshot_id)
        assert out(copy, "cat file; pgrep -c sleep; true") == seen
        assert (copy.get_info().template_id, copy.get_info().metadata.get("stockade.kept")) == (
            snapshot.snapshot_id,
            kept,
        )
    assert copy.fork()[0].get_info().template_id == "plain"
    assert copy.list_snapshots().next_items() == []

    for other in (stack.member(owner.tenant, "manager"), stack.member(stack.tenant(), "manager")):
        key = {"api_key": other.token}
        assert Sandbox.list_snapshots(**key).next_items() == []
        assert (Template.exists("plain", **key), Sandbox.delete_snapshot("plain", **key)) == (False, False)
        with pytest.raises(e2b.SandboxException, match="no template"):
            Sandbox.create("plain", **key)
    assert [Sandbox.delete_snapshot("plain") for _ in range(2)] == [True, False]
    assert out(copy, "cat file") == "kept"


@pytest.mark.soak
def test_a_build_copies_runs_and_keeps_its_server(owner, tmp_path):
    (tmp_path / "site/etc").mkdir(parents=True)
    for name in ("site/index.html", "site/etc/extra", "a b.txt", "c.txt"):
        (tmp_path / name).write_text(name)
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"APP": "/srv/my app", "PATH": "/opt/tools:$PATH", "TEXT": '"`x`" $(y) \\'})
        .set_workdir("$APP")
        .copy("site", "public")
        .copy("*.txt", "notes/", user="root", mode=0o600)
        .copy("c.txt", "/opt/new/renamed")
        .copy("site/", "/")
        .run_cmd('echo "$TEXT"; echo ${PATH%%:*}; id -un; touch made')
        .set_user("root")
        .set_start_cmd("python3 -m http.server 8123 -d public", e2b.wait_for_port(8123))
    )
    assert not Template.exists("web")
    entries = []
    built = Template.build(template, "web", cpu_count=1, memory_mb=256, on_build_logs=entries.append)
    assert '\n"`x`" $(y) \\\n/opt/tools\nuser\n' in "\n".join(each.message for each in entries)
    assert (Template.exists("web"), Template.get_build_status(built).status.value) == (True, "ready")
    assert [(each.names, each.memory_mb) for each in Template.list().next_items()] == [(["web"], 256)]

    sandbox = Sandbox.create("web")
    assert (
        out(sandbox, "curl -s localhost:8123; echo; id -un; pwd; echo $TEXT")
        == "site/index.html\nroot\n/srv/my app"
    )
    assert out(sandbox, "stat -c '%U %a %n' . made notes/* /opt/new/renamed /etc/extra /etc").split("\n") == [
        "user 755 .",
        "user 644 made",
        "root 600 notes/a b.txt",
        "root 600 notes/c.txt",
        "user 644 /opt/new/renamed",
        "user 644 /etc/extra",
        "root 755 /etc",
    ]
    info = Template.get_info("web")
    assert (sandbox.get_info().memory_mb, info.spawn_count, info.default_build.memory_mb) == (256, 1, 256)

    entries.clear()
    again = Template(file_context_path=tmp_path).from_template("web").copy("site", "public")
    with pytest.raises(e2b.BuildException, match="RUN ls made; exit 3 exited with 3"):
        Template.build(again.run_cmd("ls made; exit 3"), "web", on_build_logs=entries.append)
    assert {"Skipping upload of 'site', already cached", "made"} <= {each.message for each in entries}
    assert (Template.exists("web"), Template.delete("web"), Template.exists("web")) == (True, True, False)


def test_what_a_build_cannot_do_is_named(stack, owner):
    for template, name, options, words in [
        (Template().from_python_image("3.12"), "a", {}, "python:3.12"),
        (Template().from_image("a", "name", "secret"), "a", {}, "fromImageRegistry"),
        (Template().from_base_image().set_user("www"), "a", {}, "www"),
        (Template().from_base_image(), "a:v1", {}, "tags"),
        (Template().from_base_image(), "base", {}, "default image"),
        (Template().from_base_image(), "a", {"min_free_disk_mb": 5}, "minFreeDiskMb"),
    ]:
        with pytest.raises(e2b.BuildException, match=words):
            Template.build(template, name, **options)
    with pytest.raises(e2b.TemplateException, match="tags"):
        Template.assign_tags("a", "v1")

    with httpx.Client(base_url=stack.url, trust_env=False) as http:
        path = f"/templates/a/files/{'0' * 64}"
        url = http.get(path, headers={"X-API-Key": owner.token}).json()["url"]
        statuses = [
            http.put(each, content=b"x").status_code for each in (path, url.replace("0" * 64, "1" * 64), url)
        ]
        assert statuses == [401, 401, 200]
        colleague = stack.member(owner.tenant, "manager")
        present = [
            http.get(path, headers={"X-API-Key": each.token}).json()["present"] for each in (owner, colleague)
        ]
        assert present == [True, False]
        owner.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{owner.token_id}")
        assert http.put(url, content=b"x").status_code == 401
