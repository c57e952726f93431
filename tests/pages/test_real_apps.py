"""JupyterLab and Streamlit in a preview, with their host and origin checks as they come."""

import pytest
from playwright.sync_api import expect

from tests.pages import real_apps
from tests.work.listening import forwarded, ports

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

SCRIPT = """
import streamlit as st
if st.button("Count"):
    st.write(f"Counted {6 * 7}")
if file := st.file_uploader("File"):
    st.write(f"Got {file.size} bytes")
"""
SLOW = {"timeout": 120_000}


def start(session, module, port):
    env = {"PYTHONPATH": "/workspace/apps", "JUPYTER_PATH": "/workspace/apps/share/jupyter"}
    # Outside site-packages, Streamlit takes itself for a checkout, and serves no front end.
    env["STREAMLIT_GLOBAL_DEVELOPMENT_MODE"] = "false"
    session.sh(
        f"python3 -m {module} >/tmp/{port}.log 2>&1 & until curl -so /dev/null localhost:{port}; "
        f"do sleep 0.5; kill -0 $! || {{ cat /tmp/{port}.log; exit 1; }}; done",
        env=env,
        wait_seconds=200,
    )
    assert module.split()[0] in ports(session)[port]
    return session.ok("POST", "/previews", port=port, access="link")["url"]


def test_jupyter_and_streamlit_work_unchanged(owner, chromium):
    session = owner.session(limits={"memory_mb": 2048, "disk_mb": 4096})
    assert real_apps.archive().exists(), "Run the tests with scripts/test --full."
    with real_apps.archive().open("rb") as content:
        session.request("PUT", "/files?path=apps.tar", content=content).raise_for_status()
    session.request("PUT", "/files?path=app.py", content=SCRIPT).raise_for_status()
    session.sh("tar -xf apps.tar && rm apps.tar && mkdir notes && echo noted > notes/a.txt", wait_seconds=300)

    with chromium.new_context() as browser:
        browser.set_default_timeout(SLOW["timeout"])
        tab = browser.new_page()
        options = "--app-dir apps/share/jupyter/lab --IdentityProvider.token=secret notes"
        tab.goto(start(session, f"jupyterlab {options}", 8888))
        tab.get_by_label("Password or token").fill("secret")
        tab.keyboard.press("Enter")
        tab.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
        # The toolbar says idle before there is a kernel, and a cell that is run then is dropped.
        expect(tab.get_by_text("(ipykernel) | Idle")).to_be_visible(**SLOW)
        (cell := tab.locator(".jp-Cell .cm-content").first).click()
        tab.keyboard.type("6*7")
        expect(cell).to_have_text("6*7")
        tab.keyboard.press("Shift+Enter")
        expect(tab.locator(".jp-OutputArea-output")).to_have_text("42", **SLOW)
        # Jupyter checks the Referer of this one.
        assert tab.evaluate("fetch('/files/a.txt').then((reply) => reply.text())") == "noted\n"

        tab = browser.new_page()
        tab.goto(start(session, "streamlit run app.py --server.headless true", 8501))
        tab.get_by_role("button", name="Count").click()
        expect(tab.get_by_text("Counted 42")).to_be_visible(**SLOW)
        file = {"name": "a.bin", "mimeType": "application/octet-stream", "buffer": bytes(3_000_000)}
        tab.locator("input[type=file]").set_input_files(file)
        expect(tab.get_by_text("Got 3000000 bytes")).to_be_visible(**SLOW)

        with forwarded(session, 8501) as url:
            (local := browser.new_page()).goto(url)
            expect(local.get_by_role("button", name="Count")).to_be_visible(**SLOW)
            generation = session.suspend(wait_seconds=200)["generation"]
            # Streamlit polls its health check once it has lost its socket.
            tab.wait_for_event("response", lambda reply: reply.status == 503)
            local.wait_for_event("requestfailed")
            assert session.get()["state"] == "suspended"
            local.reload()
            expect(local.get_by_role("button", name="Count")).to_be_visible(**SLOW)
            assert session.get()["generation"] == generation + 1
