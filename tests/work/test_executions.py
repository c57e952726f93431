"""Code in a real ipykernel. A kernel is slow to start, so each test asks much of one."""

import base64
import io
import uuid

import pytest
from PIL import Image

from tests.checkpoints.support import fork, roll_back, take
from tests.client import eventually, refusal
from tests.egress.support import BEARER, add_credential
from tests.kernels import SHOW_PNG, session_with_kernel
from tests.servers import Server

TABLE = """display(IPython.display.HTML('''<style>td {color: red}</style><table onclick="go()"><tr><td colspan=2>1 &lt; 2
<img src="data:image/png;base64,AAAA"><script>go()</script><a href="https://example.com">link</a></table>'''))"""
UNTIL_TOLD = "import os, time\nprint('began', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.02)\n"


def value_of(session, code, **fields):
    done = session.execute(code, **fields)
    assert (done["state"], done["exit_code"], done["error"]) == ("exited", 0, None), done
    return done["results"][-1]["text"] if done["results"] else None


def get(session, execution, wait_seconds=100):
    return session.ok("GET", f"/executions/{execution['id']}?wait_seconds={wait_seconds}")


def begun(session, code):
    execution = session.execute(code, wait_seconds=0)
    eventually(lambda: get(session, execution, 0)["stdout"] == "began\n", 100)
    return execution


def kinds(execution):
    return [notice["kind"] for notice in execution["notices"]]


def check_output_and_errors(notebook):
    code = "import sys; x = 41; print('out'); print('\\x1e\\x1b[31merr\\x1b[2J', file=sys.stderr); x + 1"
    first = notebook.execute(code)
    assert (first["stdout"], first["stderr"]) == ("out\n", "\\x1eerr\\x1b[2J\n")
    assert first["results"] == [{"text": "42", "html": None, "png": None, "main": True}]
    assert (first["error"], first["notices"], first["execution_count"]) == (None, [], 1)
    failed = notebook.execute("raise ValueError('bad \\x07')")
    assert (failed["exit_code"], failed["error"]["name"]) == (1, "ValueError")
    assert failed["error"]["value"] == "bad \\x07"
    assert "Traceback" in failed["error"]["traceback"]
    assert "x1b" not in failed["error"]["traceback"]
    assert notebook.execute("input()")["error"]["name"] == "StdinNotImplementedError"
    assert value_of(notebook, "import os; os.environ['A']", env={"A": "once"}) == "'once'"
    notebook.ok("PATCH", env={"B": "later"})
    assert value_of(notebook, "os.environ.get('A'), os.environ['B']") == "(None, 'later')"
    many = notebook.execute("for i in range(150): display(i)")
    assert (len(many["results"]), many["truncated"]) == (100, True)


def check_results_are_inert(stack, notebook):
    shown = notebook.execute(SHOW_PNG + TABLE)
    picture, table = shown["results"]
    png = base64.b64decode(picture["png"])
    assert b"SECRET" not in png
    assert Image.open(io.BytesIO(png)).getcolors() == [(6, (255, 0, 0))]
    assert table["html"] == '<table><tbody><tr><td colspan="2">1 &lt; 2\nlink</td></tr></tbody></table>'
    assert table["text"].endswith("[An image was removed from the HTML.]")
    folder = stack.layout.node / "sessions" / uuid.UUID(notebook.id).hex / "commands"
    # A second read does not go back to what the sandbox wrote.
    (folder / f"{uuid.UUID(shown['id']).hex}.3.0").write_bytes(b"")
    assert get(notebook, shown) == shown

    stack.operator.ok("PATCH", f"/tenants/{notebook.client.tenant}", exports="reviewed")
    for closed in (get(notebook, shown), notebook.execute("display(IPython.display.Image(png))")):
        assert closed["results"][0]["png"] is None
        assert "An image was withheld" in closed["results"][0]["text"]
        command = notebook.ok("GET", f"/commands/{closed['id']}")
        assert (command["kernel"], command["stdout"], command["stderr"]) == ("default", "", "")
        with notebook.stream(closed) as events:
            assert [name for _, name, _ in events] == ["end"]


def check_queueing_and_interrupts(notebook):
    running = begun(notebook, f"order = []\n{UNTIL_TOLD}")
    queued = [notebook.execute(f"order.append({number})", wait_seconds=0) for number in range(4)]
    assert notebook.ok("POST", f"/executions/{queued[1]['id']}/cancel")["state"] == "cancelled"
    assert notebook.ok("POST", f"/executions/{running['id']}/cancel")["state"] == "cancelled"
    assert value_of(notebook, "order") == "[0, 2, 3]"
    assert notebook.execute(UNTIL_TOLD, timeout_seconds=0.3)["state"] == "timed_out"
    assert value_of(notebook, "x") == "41"


def test_a_kernel_runs_code_and_keeps_its_variables(stack, notebook):
    check_output_and_errors(notebook)
    check_queueing_and_interrupts(notebook)
    check_results_are_inert(stack, notebook)

    running = begun(notebook, f"{UNTIL_TOLD}x")
    (copy,) = fork(notebook)
    notebook.suspend()
    for each in (notebook, copy):
        each.sh("touch go")
        latest = each.ok("GET", "/executions")["items"][0]
        assert (latest["id"] == running["id"]) == (each is notebook)
        assert get(each, latest)["results"][0]["text"] == "41"

    died = copy.execute("os._exit(3)")
    assert (died["error"]["name"], "exit code 3" in died["error"]["value"]) == ("KernelDied", True)
    after = copy.execute("x")
    assert (kinds(after), after["error"]["name"]) == (["kernel_reset"], "NameError")
    assert value_of(notebook, "x") == "41"
    notebook.ok("DELETE", "/kernels/default")
    assert refusal(notebook.request("DELETE", "/kernels/default")) == (404, "not_found")
    assert notebook.events("kernel_deleted")


def test_bad_requests_and_an_image_without_a_kernel(stack, session):
    keyed = {"json": {"code": "1", "wait_seconds": 100}, "headers": {"Idempotency-Key": "a"}}
    done, repeated = (session.request("POST", "/executions", **keyed).json() for _ in range(2))
    assert done == repeated
    assert (done["exit_code"], done["error"]["name"]) == (1, "KernelUnavailable")
    assert "`dev`" in done["error"]["value"]
    assert "pip install ipykernel" in done["error"]["value"]
    for wrong in (
        {"kernel": "../a"},
        {"code": "#" * (2**20 + 1)},
        {"timeout_seconds": 0},
        {"env": {"1": ""}},
    ):
        reply = session.request("POST", "/executions", json={"code": "1"} | wrong)
        assert (reply.status_code, reply.json()["field"]) == (422, *wrong)
    assert refusal(session.request("GET", f"/executions/{session.run('true')['id']}")) == (404, "not_found")
    assert [each["id"] for each in session.ok("GET", "/executions")["items"]] == [done["id"]]

    watcher = stack.member(session.client.tenant)
    session.ok("PUT", f"/shares/{watcher.username}", access="watch")
    assert watcher.ok("GET", f"{session.path}/executions/{done['id']}") == done
    for method, path in (
        ("POST", "executions"),
        ("POST", f"executions/{done['id']}/cancel"),
        ("DELETE", "kernels/default"),
    ):
        body = {"code": "1"} if path == "executions" else None
        assert refusal(watcher.request(method, f"{session.path}/{path}", json=body)) == (
            403,
            "control_required",
        )


@pytest.mark.soak
def test_charts_and_tables(owner):
    notebook = session_with_kernel(owner, charts=True)
    code = "import pandas; frame = pandas.DataFrame({'total': [1, 4, 9]}); frame.plot(); frame"
    table, chart = notebook.execute(code)["results"]
    assert ("<td>9</td>" in table["html"], "style" in table["html"]) == (True, False)
    assert Image.open(io.BytesIO(base64.b64decode(chart["png"]))).width > 400
    jpeg = "import io, PIL.Image, IPython.display as d; PIL.Image.new('RGB', (5, 4)).save(f := io.BytesIO(), 'JPEG')"
    (photo,) = notebook.execute(f"{jpeg}; d.Image(f.getvalue())")["results"]
    assert Image.open(io.BytesIO(base64.b64decode(photo["png"])), formats=["PNG"]).size == (5, 4)


@pytest.mark.soak
def test_a_kernel_through_sleep_rollback_and_a_restart_of_the_node(stack, notebook):
    value_of(notebook, "x = 1")
    assert value_of(notebook, "'x' in dir()", kernel="other") == "False"
    checkpoint = take(notebook)
    running = begun(notebook, f"x = 2; display('before')\n{UNTIL_TOLD}x")
    stack.kill("node")
    notebook.sh("touch go")
    assert [each["text"] for each in get(notebook, running)["results"]] == ["'before'", "2"]
    roll_back(notebook, checkpoint)
    assert value_of(notebook, "x") == "1"
    notebook.ok("PATCH", idle_seconds=2)
    assert notebook.until(60, state="suspended")["kept"] == "snapshot"
    notebook.ok("PATCH", idle_seconds=600)
    assert value_of(notebook, "x") == "1"
    notebook.suspend(memory=False)
    assert kinds(notebook.execute("1")) == ["memory_lost", "kernel_reset"]
    assert kinds(notebook.execute("1")) == []


@pytest.mark.soak
def test_code_that_misbehaves(stack, owner):
    notebook = session_with_kernel(owner, limits={"memory_mb": 512})
    notebook.sh("echo 'raise SystemExit' > random.py")
    assert notebook.execute("1", timeout_seconds=0.2)["state"] == "timed_out"
    flood = notebook.execute("for i in range(2000): print(str(i) * 50, flush=True)")
    assert (flood["truncated"], flood["stdout"][-9:]) == (True, "19991999\n")
    assert notebook.execute("!rm -rf /tmp/*; echo gone")["stdout"] == "gone\n"
    stubborn = begun(notebook, f"import signal; signal.signal(2, signal.SIG_IGN)\n{UNTIL_TOLD}")
    assert kinds(notebook.ok("POST", f"/executions/{stubborn['id']}/cancel")) == ["kernel_busy"]
    waiting = notebook.execute("'signal' in dir()", wait_seconds=0)
    notebook.ok("DELETE", "/kernels/default")
    assert get(notebook, waiting)["results"][0]["text"] == "False"
    died = notebook.execute("kept = []\nwhile True: kept.append(b'x' * 2**22)")
    assert (died["error"]["name"], "out of memory" in died["error"]["value"]) == ("KernelDied", True)
    assert kinds(notebook.execute("1")) == ["kernel_reset"]
    with Server() as api:
        stack.allow(owner.tenant, api)
        add_credential(owner, api)
        notebook.ok("PATCH", credentials=["key"])
        request = f"Request('{api.url}/', headers={{'Authorization': 'Bearer ' + os.environ['API_KEY']}})"
        value_of(notebook, f"import os; from urllib.request import *; urlopen({request}).status")
        assert api.authorizations() == [BEARER]
