"""What every driver must do for checkpoints, on real sandboxes."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB
from runtimes.drivers import DRIVERS
from tests.drivers import test_contract
from tests.drivers.test_contract import CLASSES, COUNTER, IN_CLUSTER
from tests.stack import ROOT, runtime_on, shared_store

subject = test_contract.subject

FILES = """
head -c 1M /dev/urandom > data; ln data same; ln -s /etc/passwd link; truncate -s 1G ~/sparse; echo end >> ~/sparse
mkdir /output/closed; echo in > /output/closed/file; chmod 0 /output/closed/file; chmod 500 /output/closed
chmod 751 data; touch -d 2001-02-03 data
"""
LISTING = """
stat -c '%N %F %a %U:%G %h %s %Y' data same link ~/sparse /output/closed/file; stat -c %a /output/closed
sha256sum data; tail -c 4 ~/sparse; du -m ~/sparse; cat /input/given
"""
# It writes to one folder and then to another, so a copy of one instant finds them at most a line apart.
IN_STEP = "(while :; do echo >> first; echo >> /output/second; sleep 0.005; done) >/dev/null 2>&1 &"
# Each line has the time just before its draw. The kernel soon reseeds by itself, so the first draws matter.
DRAW = """python3 -uc 'import os, time
while True: print(time.time(), os.urandom(16).hex()); time.sleep(0.01)' > drawn 2>&1 &"""


def classes(*in_ci, among=CLASSES):
    chosen = [pytest.param(name, marks=[pytest.mark.soak] * (name not in in_ci)) for name in among]
    return pytest.mark.parametrize("subject", chosen, indirect=True)


def take(subject):
    checkpoint = uuid.uuid4().hex
    subject.stop() if subject.spec.driver in IN_CLUSTER else subject.flush()
    subject.copy_volume(checkpoint)
    subject.thaw()
    subject._run(subject.runtime.seal_checkpoint(checkpoint))
    return checkpoint


def become(subject, session):
    subject.disconnect()
    subject.id = session


@classes("gvisor", "docker-runc")
def test_a_copy_is_whole_of_one_instant_and_independent(subject):
    source, fork, runtime = subject.id, uuid.uuid4().hex, subject.runtime
    subject.boot()
    subject.sh(f"{FILES} {IN_STEP} until [ -s /output/second ]; do sleep 0.1; done")
    before = subject.sh(LISTING)
    checkpoint = take(subject)
    assert subject._run(runtime.checkpoint_bytes(checkpoint)) >= MIB
    if subject.spec.driver in IN_CLUSTER:
        subject.boot()
    subject.sh("echo later | tee -a data > later")
    with pytest.raises(RuntimeFailure):
        subject.replace_volume(checkpoint)
    subject.stop()

    become(subject, fork)
    subject.replace_volume(checkpoint)
    subject.boot()
    assert subject.sh(LISTING) == before
    assert subject.sh("echo $(( $(wc -l < first) - $(wc -l < /output/second) )); ls later 2>/dev/null") in (
        "0",
        "1",
    )
    subject.sh("echo fork | tee -a data > forked")
    subject.destroy()

    become(subject, source)
    subject.replace_volume(checkpoint)
    for _ in range(2):
        subject._run(runtime.erase_checkpoint(checkpoint))
    assert subject._run(runtime.checkpoint_bytes(checkpoint)) == 0
    with pytest.raises(RuntimeFailure):
        subject.replace_volume(checkpoint)
    subject.boot()
    assert subject.sh(f"{LISTING} ls later forked 2>/dev/null") == before
    assert subject._run(runtime.sessions()) == [source]


@classes(among=[name for name in CLASSES if DRIVERS[CLASSES[name][0]].copies_memory])
def test_copies_of_memory_go_on_with_their_own_randomness_and_the_right_time(subject, tmp_path):
    source, checkpoint, drawn = subject.id, uuid.uuid4().hex, []
    origin = subject.boot()
    subject.sh(f"{COUNTER} {DRAW} until [ -s count -a -s drawn ]; do sleep 0.1; done")
    subject.snapshot(tmp_path)
    subject.copy_volume(checkpoint)
    subject.proceed()
    subject._run(subject.runtime.seal_checkpoint(checkpoint))
    subject.sh("touch later")
    subject.destroy()
    for _ in range(2):
        become(subject, uuid.uuid4().hex)
        subject.replace_volume(checkpoint)
        subject.create(subject.spec, origin)
        restored_at = time.time()
        subject.restore(tmp_path)
        subject.greet()
        asked_at = time.time()
        assert asked_at - 1 < float(subject.sh("date +%s.%N")) < time.time() + 1
        counted = subject.sh(
            "n=$(wc -l < count) d=$(wc -l < drawn); until [ $(wc -l < count) -gt $((n + 9)) -a $(wc -l < drawn) -gt $((d + 2)) ]; do sleep 0.1; done; cat count"
        )
        assert counted.split() == [str(number + 1) for number in range(len(counted.split()))]
        assert subject.sh("ls /workspace; cat /input/given").split() == ["count", "drawn", "given"]
        lines = map(str.split, subject.sh("cat drawn").splitlines()[:-1])
        drawn.append({value for at, value in lines if float(at) > restored_at})
        subject.destroy()
    assert all(drawn)
    assert drawn[0].isdisjoint(drawn[1])
    become(subject, source)


@classes()
@pytest.mark.timeout(600)
def test_a_replacement_that_is_killed_leaves_all_the_old_files_or_all_the_new(subject):
    write, read = "echo {} | tee file ~/file /output/file", "cat file ~/file /output/file"
    subject.boot()
    subject.sh(write.format("saved"))
    checkpoint, seen = take(subject), set()
    subject.stop()
    subject.boot()
    for step in itertools.count():
        subject.sh(write.format("present"))
        subject.stop()
        arguments = [subject.layout.data, subject.spec.driver, subject.id, checkpoint, str(step)]
        status = subprocess.run(
            [sys.executable, "-m", __name__, *arguments], cwd=ROOT, check=False
        ).returncode
        subject.new_driver()
        subject.boot()
        seen.add(" ".join(subject.sh(read).split()))
        if not status:
            break
        assert status == -signal.SIGKILL
    assert seen == {"present present present", "saved saved saved"}


def replace_until_killed(data, driver, session, checkpoint, step):
    """Every driver commits by renaming a file, so it dies just before and just after each rename."""
    runtime, steps, rename = (
        runtime_on(Layout(Path(data), shared_store()), driver),
        itertools.count(),
        os.replace,
    )

    def mortal(*paths):
        for action in (lambda: rename(*paths), lambda: None):
            if next(steps) == int(step):
                os.kill(os.getpid(), signal.SIGKILL)
            action()

    os.replace = mortal
    asyncio.run(runtime.replace_volume(session, checkpoint))


if __name__ == "__main__":
    replace_until_killed(*sys.argv[1:])
