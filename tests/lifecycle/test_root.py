"""All that a session writes lasts, but for /tmp, /run and /dev/shm."""

import pytest

from runtimes.drivers.gvisor.features import Feature
from tests import builds
from tests.client import refusal

CHANGE = """
echo x > /usr/local/bin/tool; chown 7:8 /usr/local/bin/tool; chmod 754 /usr/local/bin/tool
rm /usr/bin/wget; mv /etc/vim /usr/share/moved; echo '127.0.0.2 mine' >> /etc/hosts
touch /tmp/gone /run/gone /dev/shm/gone /var/tmp/kept
"""
LOOK = """
stat -c '%u:%g %a' /usr/local/bin/tool; cat /usr/local/bin/tool; grep -c mine /etc/hosts
ls -d /usr/bin/wget /etc/vim /usr/share/moved/vimrc /{tmp,run,dev/shm}/gone /var/tmp/kept 2>/dev/null
"""
SEEN = "7:8 754\nx\n1\n/usr/share/moved/vimrc\n/var/tmp/kept\n"


@pytest.mark.parametrize("loss", ["discarded", "killed"])
def test_the_root_filesystem_outlasts_the_memory(stack, session, loss):
    session.sh(CHANGE, user="root")
    if loss == "killed":
        stack.kill_sandbox(session.id)
        session.until(state="suspended", kept="files")
    else:
        assert session.suspend(memory=False)["kept"] == "files"
    after = session.run(LOOK)
    assert after["stdout"] == SEEN
    assert [notice["kind"] for notice in after["notices"]] == ["memory_lost"]
    assert session.run("true")["notices"] == []


def test_a_session_that_has_wrecked_its_root_still_gives_its_files(session):
    session.sh("echo durable | tee file > ~/file")
    wreck = "cp /bin/true /bad.so; mv /home /moved; touch /home; echo /bad.so > /etc/ld.so.preload; rm -rf /etc/passwd /usr/bin /usr/lib/*-linux-gnu"
    session.run(wreck, user="root")
    session.suspend(memory=False)
    for path in ("/workspace/file", "/home/user/file"):
        assert session.request("GET", f"/files?path={path}").text == "durable\n"


def test_everything_shares_one_hard_size_and_a_full_volume_still_starts(owner):
    session = owner.session(limits={"disk_mb": 64})
    session.sh(
        "x=kept; sudo dd if=/dev/zero of=/usr/fill bs=1M count=20 2>&1; dd if=/dev/urandom of=/tmp/fill bs=1M count=20 2>&1",
        shell="s",
    )
    assert "No space left" in session.run("dd if=/dev/zero of=fill bs=1M count=40")["stderr"]
    assert 5 * 2**20 < int(session.sh("stat -c %s fill")) <= 24 * 2**20
    assert "No space left" in session.run("dd if=/dev/zero of=/tmp/more bs=1M count=40")["stderr"]
    assert refusal(session.request("PUT", "/files?path=more", content=bytes(5_000_000))) == (507, "disk_full")
    session.suspend()
    assert session.sh("echo $x; wc -c < /tmp/fill; rm /tmp/*", shell="s") == f"kept\n{20 * 2**20}"
    session.run(
        "cat /dev/zero >> fill; mkdir many; python3 -c 'import os\nfor n in range(10**4): os.mknod(f\"many/{n}\")'"
    )
    session.suspend(memory=False)
    assert session.sh("rm -r fill; sudo rm /usr/fill; sudo touch /usr/room && echo room") == "room"


def test_links_can_be_listed(session):
    listed = session.run("ln -s a b; ls -l")
    assert "b -> a" in listed["stdout"]
    assert ("Bad file descriptor" in listed["stderr"]) != builds.has(Feature.LINK_ATTRIBUTES)
