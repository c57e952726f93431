import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from runtimes.drivers.gvisor.features import Feature
from tests import builds

CLIENT = """
import sys, urllib.request
while True:
    try:
        urllib.request.urlopen("http://127.0.0.1:8000/", timeout=2).read()
        open("/tmp/served-" + sys.argv[1], "w").close()
    except OSError:
        pass
"""
ALL_SERVED = "rm -f /tmp/served-*; until [ $(ls /tmp/served-* 2>/dev/null | wc -l) = 4 ]; do sleep 0.05; done"


@pytest.mark.soak
@pytest.mark.timeout(7200)
def test_200_suspensions_with_busy_loopback_tcp_on_a_busy_host(session):
    session.request("PUT", "/files?path=client.py", content=CLIENT)
    session.sh("python3 -m http.server 8000 &>/dev/null & for n in 1 2 3 4; do python3 client.py $n & done")
    with ExitStack() as load:
        for _ in range(os.cpu_count()):
            load.callback(
                load.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill
            )
        suspended = refused = 0
        while suspended < 200:
            assert session.sh(f"{ALL_SERVED}; echo $((count++))", shell="s") == str(suspended + refused)
            reply = session.request("POST", "/suspend", json={"wait_seconds": 110}).json()
            if reply.get("code") == "snapshot_failed" and not builds.has(Feature.HALF_OPEN_RESTORE):
                # After a wake, gVisor stalls connections from ports that were in TIME_WAIT.
                assert "half open" in reply["detail"]
                refused += 1
                assert refused <= 200
            else:
                assert (reply["state"], reply["kept"]) == ("suspended", "snapshot"), reply
                suspended += 1
    assert session.sh("echo $count", shell="s") == str(suspended + refused)
    print(f"{refused} suspensions were refused")
