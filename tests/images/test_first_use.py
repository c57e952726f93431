"""`dev` is offered before it exists. CI builds it only as far as a package index of the test's own."""

import io
import threading
from contextlib import suppress

import httpx
import pytest
from PIL import Image

from tests.client import Session, eventually
from tests.images.making import busybox, oci_layout
from tests.servers import Handler, Server

TOKEN = "T0ken-of-the-host"
ADDON = (
    "#include <node_api.h>\nNAPI_MODULE_INIT() { napi_value n; napi_create_int32(env, 42, &n); return n; }\n"
)


class EmptyIndex(Handler):
    def fall_back(self):
        self.server.may_answer.wait()
        with suppress(OSError):
            self.reply(404)


def ask_for_dev(client):
    made = client.ok("POST", f"/sessions?tenant={client.tenant}", image="dev", wait_seconds=0)
    assert (made["state"], made["reason"], made["waiting_for"]) == ("queued", "building_image", "image")
    return Session(client, made["id"])


def dev_image(client):
    (found,) = (each for each in client.ok("GET", "/images")["items"] if each["name"] == "dev")
    return found


@pytest.fixture
def index():
    with Server(EmptyIndex, tls=False, may_answer=threading.Event()) as server:
        yield server
        server.may_answer.set()


@pytest.mark.soak
def test_sessions_wait_for_one_build_through_a_crash_and_a_failure(unstarted_stack, index, image, tmp_path):
    stack = unstarted_stack
    stack.env = {name: value for name, value in stack.env.items() if not name.startswith("PIP_")}
    stack.env |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_DEFAULT_TIMEOUT": "600"}
    stack.env["PIP_INDEX_URL"] = f"http://127.0.0.1:{index.port}/{TOKEN}/simple"
    with stack:
        owner, stranger = stack.operator, stack.member(stack.tenant())
        assert dev_image(owner)["state"] == "unbuilt"
        cookies = httpx.get(stack.cli("login-link", "operator"), trust_env=False).cookies

        def page(path):
            return httpx.get(stack.url + path, cookies=cookies, trust_env=False).text

        assert "dev (built on first use)" in page("/sessions/new")
        first, second = ask_for_dev(owner), ask_for_dev(stranger)
        job = stranger.ok("POST", "/jobs", image="dev", steps=[{"command": "true"}], wait_seconds=0)
        eventually(lambda: index.seen and "step 1 of 8, downloading Python" in second.get()["reason_detail"])
        assert dev_image(stranger)["progress"]["stage"].startswith("step 1 of 8")
        assert "step 1 of 8" in page(first.path)
        assert owner.session().sh("echo not held up") == "not held up"
        assert len(index.seen) == 1

        # The next build could not take the lock if any process of this one were left.
        stack.kill("node")
        eventually(lambda: len(index.seen) == 2)
        assert first.get()["state"] == "queued"

        index.may_answer.set()
        for session in (first, second):
            failed = session.until(state="suspended", reason="start_failed")
            assert "Could not download the Python packages" in failed["reason_detail"]
            assert "No matching distribution" in failed["reason_detail"]
        assert dev_image(stranger)["error"]["detail"].rstrip(".") in failed["reason_detail"]
        assert stranger.ok("GET", f"/jobs/{job['id']}?wait_seconds=30")["reason"] == "start_failed"
        assert len(index.seen) == 2

        index.may_answer.clear()
        assert second.ok("POST", "/resume", wait_seconds=0)["waiting_for"] == "image"
        eventually(lambda: len(index.seen) == 3)
        digest = image("import", "dev", oci_layout(tmp_path / "dev", busybox()))["digest"]
        assert second.until(state="running")["image_digest"] == digest == dev_image(owner)["digest"]
        assert first.get()["state"] == "suspended"
        assert "Traceback" not in stack.log
        assert TOKEN not in stack.log + failed["reason_detail"]


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_dev_is_built_for_real(unstarted_stack):
    # It keeps an installation under test from resolving the mirrors' names.
    del unstarted_stack.env["PYTHONPATH"]
    with unstarted_stack as stack:
        session = ask_for_dev(stack.operator)
        started = eventually(
            lambda: (now := session.get())["state"] in ("running", "suspended") and now, 1500
        )
        assert started["state"] == "running", started["reason_detail"]
        assert session.sh("echo 'int main() { return 42; }' | c++ -xc++ - && ./a.out; echo $?") == "42"
        assert session.sh("node -p 'typeof process.release.lts'") == "string"
        package = '{"name": "hi", "version": "1.0.0", "bin": "hi.js"}'
        session.sh(f"echo '{package}' > package.json; printf '#!/usr/bin/env node\\nconsole.log(42)' > hi.js")
        assert session.sh("npm install -g --offline . >&2 && hi") == "42"
        assert session.sh("sudo npm install -g --offline . >&2 && /usr/local/bin/hi") == "42"
        session.sh("cat > a.c", stdin=ADDON)
        session.sh("cat > binding.gyp", stdin='{"targets": [{"target_name": "a", "sources": ["a.c"]}]}')
        assert session.sh("npm install --offline >&2 && node -p 'require(\"./build/Release/a\")'") == "42"
        assert session.sh("pip freeze | grep -c '^pandas=='; ls /opt/node/conda-meta || :") == "1"
        assert session.sh("uv venv -q && .venv/bin/python -c 'print(42)'") == "42"
        session.sh(
            "python -c \"import ipykernel, pandas; pandas.Series([1, 3]).plot().figure.savefig('a.png')\""
        )
        chart = session.request("GET", "/files?path=/workspace/a.png").content
        assert Image.open(io.BytesIO(chart)).size == (640, 480)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_recipe_is_built_for_real(unstarted_stack, tmp_path):
    (tmp_path / "bc.toml").write_text('packages = ["bc"]')
    with unstarted_stack as stack:
        stack.cli("image", "build", "bc", str(tmp_path / "bc.toml"))
        assert stack.operator.session(image="bc").sh("echo 6*7 | bc") == "42"
