"""A kernel in each driver's sandbox."""

import pytest

from tests.kernels import SHOW_PNG, session_with_kernel
from tests.stack import Stack
from tests.work.test_executions import UNTIL_TOLD, begun, kinds, value_of

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]


@pytest.mark.parametrize("driver", ["docker", "microvm"])
def test_a_kernel(request, driver):
    settings = {"MICROVM_EMULATION": 1, "AGENT_TIMEOUT_SECONDS": 120}
    if driver == "docker":
        settings = {"DOCKER_HOST": request.getfixturevalue("docker_engine")}
    with Stack(RUNTIMES=driver, **settings) as stack:
        notebook = session_with_kernel(stack.member(stack.tenant()), wait_seconds=100)
        assert notebook.execute(SHOW_PNG)["results"][0]["png"]
        running = begun(notebook, f"x = 42\n{UNTIL_TOLD}")
        assert notebook.ok("POST", f"/executions/{running['id']}/cancel")["state"] == "cancelled"
        assert value_of(notebook, "x") == "42"
        if notebook.suspend()["kept"] == "snapshot":
            assert value_of(notebook, "x") == "42"
        else:
            assert kinds(notebook.execute("1")) == ["memory_lost", "kernel_reset"]
        notebook.ok("DELETE", "/kernels/default")
        assert "Traceback" not in stack.log
