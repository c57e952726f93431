"""A day's work on a web project, through a suspension and a crash."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

from runtimes.drivers.gvisor.features import Feature
from tests import builds
from tests.client import refusal
from tests.egress import packages, toolbox
from tests.egress.repositories import Git, file_server
from tests.pages.support import headless_chromium
from tests.servers import Server
from tests.work import registry
from tests.work.listening import forwarded

PROJECT = {
    # vite loads rolldown's native module, so a later one replaces a file that the dev server has mapped.
    "package.json": json.dumps(
        {"type": "module", "devDependencies": {"vite": "8.3.4", "rolldown": "1.2.12"}}
    ),
    "index.html": '<script type="module" src="/main.ts"></script><script type="module" src="/hot.js"></script>',
    "hot.js": 'document.body.textContent = "cold"; import.meta.hot.accept()',
    "main.ts": 'const greeting: string = "first"; document.title = greeting',
    ".gitignore": "node_modules",
}
SERVE = "node_modules/.bin/vite --port 5173 > /tmp/vite.log 2>&1 & until curl -sfo /dev/null localhost:5173; do sleep 0.2; done"
FETCH = "curl -sf localhost:5173/main.ts | head -1"
EVERY_FILE = "find . -type f -not -path '*/.vite/*' -print0 | sort -z | xargs -0 cksum; git --no-optional-locks status --short; dpkg-query -W tool; cat /opt/tool"


@pytest.fixture
def servers(tmp_path):
    (project := tmp_path / "site").mkdir()
    for name, text in PROJECT.items():
        (project / name).write_text(text)
    commit = "git init -q; git add .; git -c user.name=Dev -c user.email=dev@example.com commit -qm First"
    subprocess.run(commit, shell=True, cwd=project, check=True)
    with Server(Git, "git", accepted=[None], root=tmp_path) as git, file_server("mirror", [None]) as mirror:
        mirror.files |= registry.files(mirror.url) | packages.apt_repository(["tool"], tmp_path)
        yield git, mirror


def check_open_tabs(session, browser, urls):
    """They get hot updates. Forgotten, they do not wake the session, and reloading the first one does."""
    tabs = [browser.new_page() for _ in urls]
    for tab, url in zip(tabs, urls, strict=True):
        # vite then pings from the page, where it can be seen.
        tab.add_init_script("delete window.SharedWorker")
        with tab.expect_console_message(lambda message: message.text == "[vite] connected."):
            tab.goto(url)
        tab.evaluate("window.notReloaded = true")
    session.sh("sed -i s/cold/hot/ site/hot.js")
    for tab in tabs:
        expect(tab.locator("body")).to_have_text("hot", timeout=30_000)
        assert tab.evaluate("window.notReloaded")
    suspended = session.suspend(wait_seconds=200)
    assert suspended["kept"] == "snapshot"
    for tab in tabs:
        with tab.expect_console_message(lambda message: "WebSocket connection" in message.text):
            pass
    assert session.get()["state"] == "suspended"
    tabs[0].reload()
    expect(tabs[0]).to_have_title("second", timeout=30_000)
    assert session.get()["generation"] == suspended["generation"] + 1


@pytest.mark.timeout(600)
def test_it_sleeps_wakes_and_survives_a_crash(stack, owner, servers):
    git, mirror = servers
    for server in servers:
        stack.allow(owner.tenant, server)
    session = owner.session(env={"npm_config_registry": mirror.url, "npm_config_audit": "false"})

    def sh(command):
        return session.sh(command, shell="s", wait_seconds=300)

    toolbox.unpack_in(session)
    sh("sudo ln -s /usr/bin/later-node /usr/local/bin/node")
    sh(f"git clone -q {git.url}/site/.git && cd site && npm install")
    sh(SERVE)
    assert sh(FETCH) == 'const greeting = "first";'
    sh(f'echo "deb [trusted=yes] {mirror.url}/debian ./" | sudo tee /etc/apt/sources.list')
    sh("sudo apt-get update --error-on=any && sudo apt-get install -y tool")
    sh("sed -i s/first/second/ main.ts; echo notes > untracked; npm install --save-dev rolldown@1.2.19")

    if not builds.has(Feature.SAVES_REPLACED_FILES):
        refused = session.request("POST", "/suspend")
        assert refusal(refused) == (409, "snapshot_failed")
        (holder,) = refused.json()["holders"]
        assert ("vite" in holder["command"], holder["path"].endswith(".node")) == (True, True)
        assert session.suspend(force=True)["kept"] == "snapshot"
        sh(SERVE)
    server_pid = sh("echo $!")
    preview = session.ok("POST", "/previews", port=5173, access="link")["url"]
    with forwarded(session, 5173) as local, headless_chromium() as browser:
        check_open_tabs(session, browser, [preview, local])
    assert sh(f"kill -0 {server_pid} && {FETCH}") == 'const greeting = "second";'
    sh(f"sed -i s/second/third/ main.ts; until {FETCH} | grep third; do sleep 0.1; done")

    before = sh(EVERY_FILE)
    assert before.endswith(
        " M hot.js\n M main.ts\n M package.json\n?? package-lock.json\n?? untracked\ntool\t1.0\ntool"
    )
    stack.kill_sandbox(session.id)
    session.until(state="suspended", reason="crashed")
    after = session.run(EVERY_FILE, cwd="site")
    assert (after["stdout"].strip(), after["notices"][0]["kind"]) == (before, "memory_lost")
    assert sh(f"cd site; {SERVE}; {FETCH}") == 'const greeting = "third";'
