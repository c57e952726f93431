"""Checkpoints, forks and templates that the third release wrote, opened by this one."""

from contextlib import ExitStack

import pytest

from tests.client import Session
from tests.stack import Stack
from tests.upgrade.release import running_release

STATE = "echo $x; cat file /input/notes"


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_every_copy_keeps_its_memory_and_files(tmp_path):
    with ExitStack() as running:
        running.push(stack := Stack(SPARES=1))
        with running_release(stack, 3, tmp_path) as operator:
            stack.start("--keep-running")
            upload = operator.post("/uploads?name=notes&tenant=default", content=b"uploaded").json()
            source = operator.session(inputs=[upload["id"]])
            source.sh("x=early; echo early > file", shell="s")
            checkpoint = source.ok("POST", "/checkpoints")["id"]
            operator.ok("POST", "/templates?tenant=default", name="base", checkpoint=checkpoint)
            source.sh("x=late; echo late > file", shell="s")
            awake = Session(operator, source.ok("POST", "/forks")["items"][0]["id"])
            awake.sh("echo report > /output/report")
            publication = awake.publish()
            source.suspend()
            stack.stop()
        stack.start()
        for session in (source, awake):
            assert session.sh(STATE, shell="s") == "late\nlate\nuploaded"
            session.suspend()
            assert session.sh(STATE, shell="s") == "late\nlate\nuploaded"
        assert operator.ok("GET", f"/publications/{publication['id']}")["artifacts"][0]["path"] == "report"
        source.ok("POST", "/rollback", checkpoint=checkpoint)
        for session in (source, operator.session(template="base")):
            assert session.sh(STATE, shell="s") == "early\nearly\nuploaded"
        assert operator.session(inputs=[upload["id"]]).sh("cat /input/notes") == "uploaded"
        assert "Traceback" not in stack.log
