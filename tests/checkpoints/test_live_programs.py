"""What becomes of running programs, connections and stored bytes when a session is copied."""

import hashlib
import uuid

import pytest

from runtimes.drivers.gvisor.features import Feature
from runtimes.protocol.client import NodeClient
from runtimes.protocol.lifecycle import PackSnapshot
from tests import builds
from tests.checkpoints.support import fork, roll_back, set_quota, take
from tests.client import Terminal, eventually, refusal
from tests.lifecycle.test_holders import HALF_OPEN
from tests.servers import Api, Server

# Each number passes through a TCP connection, and then goes to a file and to the command's output.
COUNTER = """python3 -uc '
import itertools, os, socket, time
listener = socket.create_server(("127.0.0.1", 0))
sender, receiver = socket.create_connection(listener.getsockname()), listener.accept()[0]
with open("count", "wb", buffering=0) as file:
    for number in itertools.count():
        if os.path.exists("stop"):
            break
        sender.sendall(b"%d\\n" % number)
        line = receiver.recv(99)
        file.write(line)
        os.write(1, line)
        time.sleep(0.002)
os.write(2, os.getrandom(8).hex().encode() + b" " + open("/dev/urandom", "rb").read(8).hex().encode())'"""


def folder_of(stack, checkpoint):
    return stack.layout.node / "checkpoints" / uuid.UUID(checkpoint["id"]).hex


def output_of(session, command):
    return session.request("GET", f"/commands/{command['id']}/output?stream=stdout").text


def test_a_busy_program_loses_and_repeats_nothing_in_any_copy_and_gets_fresh_randomness(session):
    counter, terminal = session.start(COUNTER), session.terminal()
    terminal.type("echo on-the-$((1 + 1))nd-line\r")
    terminal.shows("on-the-2nd-line")
    eventually(lambda: "\n20\n" in output_of(session, counter))
    saved = take(session)
    (copy,) = fork(session, checkpoint=saved["id"])
    # Its agent still knows the programs by their first ids.
    (second_copy,) = fork(copy)
    random = []

    def finish(each, command):
        each.sh("touch stop")
        random.extend(each.wait(command)["stderr"].split())
        numbers = output_of(each, command).split()
        assert numbers == each.sh("cat count").split() == list(map(str, range(max(20, len(numbers)))))

    for each in (copy, second_copy):
        Terminal(each, each.ok("GET", "/terminals")["items"][0]["id"]).shows("on-the-2nd-line")
        (command,) = each.ok("GET", "/commands")["items"]
        finish(each, command)
    terminal.type("clear; echo $((6 * 7))-later\r")
    terminal.shows("42-later")
    finish(session, counter)
    roll_back(session, saved)
    assert "later" not in terminal.shows("on-the-2nd-line")
    finish(session, counter)
    assert len(set(random)) == 8


def test_a_download_goes_on_through_a_checkpoint_and_fails_in_a_copy(stack, owner):
    with Server(Api) as server:
        stack.allow(owner.tenant, server)
        session = owner.session()
        download = session.start(f"curl -sSN {server.url}/drip")
        eventually(lambda: output_of(session, download))
        (copy,) = fork(session)
        assert copy.wait(copy.ok("GET", "/commands")["items"][0])["exit_code"] > 0
        before = len(output_of(session, download))
        eventually(lambda: len(output_of(session, download)) > before + 20)
        assert (len(server.seen), server.hung_up.is_set()) == (1, False)
        session.ok("POST", f"/commands/{download['id']}/cancel")


def test_a_sleepers_checkpoint_shares_its_snapshot_never_changes_and_is_checked_each_time(stack, owner):
    upload = owner.post("/uploads?name=notes", content=b"given").json()
    session = owner.session(inputs=[upload["id"]])
    session.sh("x=memory; echo file > file", shell="s")
    session.suspend()
    folder = folder_of(stack, saved := take(session))
    volume = stack.layout.node / f"pool/volumes/{folder.name}.ext4"

    def state():
        files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        return [hashlib.sha256(path.read_bytes()).digest() for path in files], volume.stat().st_mtime_ns

    before, pages = state(), max((folder / "snapshot").iterdir(), key=lambda path: path.stat().st_size)
    NodeClient(stack.layout.node_socket).call(PackSnapshot(uuid.UUID(session.id)))
    assert pages.samefile(stack.node_folder(session.id) / "snapshot" / pages.name)
    look = "echo $x; cat file /input/notes; echo changed > file"
    for each in (session, *fork(session, checkpoint=saved["id"])):
        assert each.sh(look, shell="s") == "memory\nfile\ngiven"
        assert each.sh("echo $STOCKADE_SESSION_ID", shell="s") == each.id
    assert state() == before

    with open(pages, "r+b") as file:
        file.write(b"damage")
    (copy,) = fork(session, checkpoint=saved["id"])
    assert copy.get()["last_resume"]["reason"] == "snapshot_damaged"
    after = copy.run(look, shell="s")
    assert (after["stdout"], after["notices"][0]["kind"]) == ("\nfile\ngiven", "memory_lost")


@pytest.mark.soak
def test_a_checkpoint_that_could_never_be_restored_is_refused(session):
    session.sh(f"x=kept; {HALF_OPEN}", shell="s")
    if builds.has(Feature.HALF_OPEN_RESTORE):
        assert fork(session)[0].sh("echo $x", shell="s") == "kept"
    else:
        assert refusal(session.request("POST", "/checkpoints")) == (409, "snapshot_failed")
    assert session.sh("echo $x", shell="s") == "kept"


@pytest.mark.soak
def test_overwriting_shared_blocks_past_the_quota_freezes_the_session(stack, owner, session):
    session.sh("head -c 300M /dev/zero > data; sync")
    saved = take(session, memory=False)
    set_quota(stack, owner.tenant, storage_mb=350)
    writer = session.start(
        "for n in $(seq 0 74); do "
        "dd if=/dev/zero of=data bs=4M count=1 seek=$n conv=notrunc,fsync status=none; sleep 0.3; done"
    )
    session.until(90, frozen=True, awake_because=["command"])
    assert refusal(session.request("POST", "/commands", json={"command": "true"})) == (507, "host_disk_full")
    owner.ok("DELETE", f"/checkpoints/{saved['id']}")
    session.until(frozen=False)
    session.ok("POST", f"/commands/{writer['id']}/cancel")
