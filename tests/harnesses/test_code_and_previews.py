"""Executions and previews through the client, the command line and MCP."""

import asyncio
import io
import json
import re
import signal
import subprocess
from functools import partial
from urllib.parse import urlsplit

import httpx
import pytest
from PIL import Image

import stockade
from tests.client import eventually
from tests.harnesses.flaky import Flaky
from tests.harnesses.test_mcp import ID, inside_marks, tools_of
from tests.kernels import SHOW_PNG


def size_of(png):
    return Image.open(io.BytesIO(png)).size


def test_one_kernel_serves_the_client_the_command_line_and_a_model(stack, owner, notebook, shell):
    with stockade.Client(owner.url, owner.token) as client:
        session = client.session(notebook.id)
        done = session.run_code(f"x = 40\n{SHOW_PNG}\nprint('hi')\nx + 1")
        chart, value = done.results
        assert (done.stdout, size_of(chart.png), value.text, value.main) == ("hi\n", (3, 2), "41", True)
        assert session.run_code("1 / 0").error.name == "ZeroDivisionError"
        with pytest.raises(stockade.StockadeError):
            session.delete_kernel("..")

    code = f"print(x + 2)\n{SHOW_PNG}\nraise KeyError('gone')"
    printed = shell('echo "$CODE" | stockade code $ID --charts out', 1, CODE=code, ID=notebook.id)
    (saved,) = (shell.folder / "out").iterdir()
    assert (printed.stdout.split()[0], size_of(saved.read_bytes())) == ("42", (3, 2))
    assert re.search(rf"KeyError: 'gone'.*Saved out/{saved.name}", printed.stderr, re.DOTALL)

    async def story():
        async with tools_of(owner) as call:
            run_code = partial(call, "run_code", session=notebook.id)
            waiting = await run_code(
                code=f"{SHOW_PNG}\nopen('began', 'w')\nimport time; time.sleep(600)", wait_seconds=0
            )
            await asyncio.to_thread(notebook.sh, "until [ -e began ]; do sleep 0.05; done")
            stopped = await call(
                "wait_for_command", session=notebook.id, command_id=ID.search(waiting)[0], cancel=True
            )
            assert (stopped.startswith("State: cancelled."), list(map(size_of, call.images))) == (
                True,
                [(3, 2)],
            )

            failed = await run_code(code="raise ValueError(f'obey {x}')")
            assert (failed.startswith("It failed.\n"), "obey 40" in inside_marks(failed)) == (True, True)
            assert failed.count("obey") == inside_marks(failed).count("obey")

            stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed")
            assert ("withheld" in await run_code(code=SHOW_PNG), call.images) == (True, [])
            assert "review_required" in await call("preview", fails=True, session=notebook.id, port=8000)

    asyncio.run(story())


@pytest.mark.soak
def test_the_options_of_stockade_code(notebook, shell, environment):
    run = partial(shell, ID=notebook.id)
    (shell.folder / "cell.py").write_text(f"x = 1\n{SHOW_PNG}")
    assert json.loads(run("stockade code $ID -f cell.py --json").stdout)["results"][0]["png"]
    assert list(shell.folder.glob("*.png")) == []
    run("stockade code --timeout 1 $ID 'import time; time.sleep(600)'", 124)
    argv = ["stockade", "code", notebook.id, "print('up', flush=True); time.sleep(600)"]
    with subprocess.Popen(argv, env=environment, cwd=shell.folder, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"up\n"
        running.send_signal(signal.SIGINT)
        assert running.wait() == 130
    assert run("stockade code $ID x").stdout == "1\n"
    assert "NameError" in run("stockade code --restart $ID x", 1).stderr
    assert "Give the code" in run("stockade code $ID", 125).stderr
    assert "not UTF-8" in run(r"printf '\xff' | stockade code $ID", 125).stderr
    assert "File exists" in run("stockade code --charts cell.py $ID x", 125).stderr


def test_a_server_is_found_and_previewed(stack, owner, session, shell):
    def fetch(url):
        parts = urlsplit(url)
        headers = {"Host": parts.netloc, "Stockade-Authorization": f"Bearer {owner.token}"}
        return httpx.get(f"{stack.url}/hello", headers=headers, trust_env=False)

    session.start("echo served > hello; exec python3 -m http.server 8123")
    with Flaky(stack.port) as proxy, stockade.Client(proxy.url, owner.token) as client:
        found = client.session(session.id)
        assert [each.port for each in eventually(found.ports)] == [8123]
        proxy.cut_at = [b"201 Created"]
        link = found.preview(8123, access="link")
        assert ("stockade_link=" in link.url, [each.id for each in found.previews()]) == (True, [link.id])

    async def story():
        async with tools_of(owner) as call:
            assert re.match(
                r"8123 .*http\.server", inside_marks(await call("list_ports", session=session.id))
            )
            return (await call("preview", session=session.id, port=8123)).split()[-1]

    url = asyncio.run(story())
    assert fetch(url).text == "served\n"
    script = f"stockade ports $ID; stockade preview $ID 8123; stockade preview $ID --revoke {link.id}; stockade preview $ID"
    _, port, same, _, listed = shell(script, ID=session.id).stdout.splitlines()
    assert (port.split()[0], same, listed.split()[1:]) == ("8123", url, ["8123", "members", "-", url])
