"""A data folder that the second release wrote, with its volumes in the pool, opened by this one."""

from contextlib import ExitStack

import pytest

from tests import builds
from tests.egress.support import CURL, add_oauth_credential
from tests.formats.documents.support import workbook
from tests.lifecycle.test_resize import ALLOCATE
from tests.servers import oauth_server
from tests.stack import Stack
from tests.upgrade.release import running_release
from tests.work.listening import ports, serve


@pytest.mark.timeout(600)
def test_sessions_artifacts_and_uploads_open_whole(tmp_path):
    with ExitStack() as running:
        running.push(stack := Stack(RUNSC=builds.debians().binary))
        oauth = running.enter_context(oauth_server(lifetime=3600))
        with running_release(stack, 2, tmp_path) as operator:
            stack.start("--keep-running")
            awake, full = operator.session(), operator.session(limits={"disk_mb": 64})
            for session in (awake, full):
                session.sh("x=kept; echo written > file", shell="s")
            assert "No space left" in full.run("cat /dev/zero > big")["stderr"]
            full.suspend()
            small = operator.session(limits={"memory_mb": 128})
            small.sh("x=kept", shell="s")
            awake.request("PUT", "/files?path=/output/a.xlsx", content=workbook(["total", 3]))
            (artifact,) = awake.publish()["artifacts"]
            upload = operator.post("/uploads?name=notes&tenant=default", content=b"uploaded").json()
            operator.ok(
                "POST", "/egress-rules?tenant=default", host=oauth.host, port=oauth.port, private=True
            )
            add_oauth_credential(operator, oauth, refresh_token="refresh-first")
            stack.stop()
        stack.start()
        for session in (awake, full):
            write = "rm -f big; head -c 9M /dev/zero > more && echo $x && cat file"
            assert session.sh(write, shell="s") == "kept\nwritten"
        serve(awake, "::1:3000")
        assert list(ports(awake)) == [3000]
        waiting = small.start("until [ -e go ]; do sleep 0.1; done; echo went")
        small.ok("PATCH", limits={"memory_mb": 512}, env={"NEW": "set"})
        assert small.sh(f"{ALLOCATE} && touch go && echo $x $NEW", shell="s") == "kept set"
        assert small.wait(waiting)["stdout"] == "went\n"
        assert operator.ok("GET", f"/artifacts/{artifact['id']}/preview")["kind"] == "document"
        assert operator.ok("PATCH", "/credentials/key?tenant=default", scope="read")["renewal_error"] is None
        fresh = operator.session(inputs=[upload["id"]], credentials=["key"])
        assert fresh.sh(f"cat /input/notes; {CURL} -f {oauth.url}") == "uploadedok"
        assert (oauth.statuses, len(oauth.tokens)) == ([200], 2)
        assert "Traceback" not in stack.log
