"""E2B's file calls on a sandbox whose snapshot holds the second release's agent."""

from contextlib import ExitStack

import e2b
import httpx
import pytest

from tests import builds
from tests.stack import Stack
from tests.upgrade.release import running_release


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_an_old_agent_does_what_it_can_and_says_what_it_cannot(tmp_path):
    with ExitStack() as running:
        running.push(stack := Stack(RUNSC=builds.debians().binary))
        with running_release(stack, 2, tmp_path) as operator:
            options = {"api_url": stack.url, "sandbox_url": stack.url, "domain": "e2b.invalid"}
            options["api_key"] = operator.token.replace("stk_", "e2b_")
            stack.start()
            sandbox = e2b.Sandbox.create(**options)
            sandbox.commands.run("printf kept > file; ln -s file link")
            sandbox.pause()
            stack.stop()
        stack.start()
        sandbox = e2b.Sandbox.connect(sandbox.sandbox_id, **options)
        assert sandbox.files.get_info("link").symlink_target == "/home/user/file"
        with pytest.raises(e2b.InvalidArgumentException, match="Use `mv`"):
            sandbox.files.rename("file", "/workspace/file")
        sandbox.files.rename("file", "other")
        assert httpx.get(sandbox.download_url("other"), trust_env=False).text == "kept"
        assert "Traceback" not in stack.log
