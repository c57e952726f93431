"""The unmodified e2b-code-interpreter SDK, pointed at loopback."""

import base64

import e2b
import httpx
import pytest
from e2b_code_interpreter import Sandbox

from tests.client import Session
from tests.kernels import SHOW_PNG, install_in

UNTIL_TOLD = "import os, time\nprint('began', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.02)\n"


@pytest.fixture
def sandbox(owner, sdk):
    made = Sandbox.create("base", envs={"A": "sandbox"})
    install_in(Session(owner, made.sandbox_id))
    return made


def test_run_code(stack, owner, sandbox):
    shown = []
    # It ends only if its output arrives while it runs.
    done = sandbox.run_code(
        f"x = 41\n{UNTIL_TOLD}{SHOW_PNG}\nx + 1",
        on_stdout=lambda _: sandbox.files.write("go", ""),
        on_result=shown.append,
    )
    assert (done.text, done.logs.stdout, done.error, done.execution_count) == ("42", ["began\n"], None, 1)
    assert shown == done.results
    assert base64.b64decode(shown[0].png).endswith(b"IEND\xaeB`\x82")
    failed = sandbox.run_code("import sys; print('err', file=sys.stderr); 1 / 0")
    assert (failed.error.name, "".join(failed.logs.stderr)) == ("ZeroDivisionError", "err\n")
    assert sandbox.run_code("os.environ['A']", envs={"A": "once"}).text == "'once'"
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("time.sleep(600)", timeout=0.5)
    assert sandbox.run_code("x, os.environ['A'], os.getcwd()").text == "(41, 'sandbox', '/home/user')"
    with pytest.raises(e2b.SandboxException, match="only in Python"):
        sandbox.run_code("1", language="js")

    context = sandbox.create_code_context(cwd="/tmp")
    listed = {each.id: each.cwd for each in sandbox.list_code_contexts()}
    assert listed == {"default": "/home/user", context.id: "/tmp"}
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(e2b.SandboxException, match="does not exist"):
        sandbox.create_code_context(cwd="/nowhere")
    with httpx.Client(
        base_url=stack.url, headers={"E2b-Sandbox-Id": sandbox.sandbox_id}, trust_env=False
    ) as http:
        assert http.get("/contexts").status_code == 401
        weaker = dict.fromkeys(("E2B-Traffic-Access-Token", "X-Access-Token"), sandbox.traffic_access_token)
        assert http.post("/execute", json={"code": "1"}, headers=weaker).status_code == 401

    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed")
    (withheld,) = sandbox.run_code(SHOW_PNG).results
    assert (withheld.png, "An image was withheld" in withheld.text) == (None, True)


@pytest.mark.soak
def test_contexts_pauses_and_deaths(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    sandbox.run_code("x = 1", context=context)
    assert sandbox.run_code("x").error.name == "NameError"
    sandbox.pause()
    sandbox.connect()
    assert sandbox.run_code("x", context=context).text == "1"
    sandbox.restart_code_context(context)
    fresh = sandbox.run_code("import os; 'x' in dir(), os.getcwd()", context=context)
    assert (fresh.text, fresh.logs.stderr) == ("(False, '/tmp')", [])
    assert sandbox.run_code("os._exit(1)", context=context).error.name == "KernelDied"
    assert "got a new one" in sandbox.run_code("1", context=context).logs.stderr[0]
    with pytest.raises(e2b.TimeoutException, match="killed"):
        sandbox.run_code(UNTIL_TOLD, on_stdout=lambda _: sandbox.kill())
