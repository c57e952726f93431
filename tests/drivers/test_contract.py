"""What every driver must do, on real sandboxes. A new driver adds itself to CLASSES."""

import asyncio
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from runtimes.base.errors import OriginGone, RuntimeFailure
from runtimes.base.importer import Budget
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB
from runtimes.drivers import DRIVERS
from runtimes.drivers.link import Link
from runtimes.drivers.streams import Transfer
from runtimes.protocol.specs import Limits, Spec
from tests.stack import remove_installation, runtime_on, shared_store

# A driver, its options, and the fixtures that it needs.
CLASSES = {
    "gvisor": ("gvisor", {}, ()),
    "docker-runc": ("docker", {"oci_runtime": "runc"}, ("docker_engine",)),
    "docker-runsc": ("docker", {"oci_runtime": "runsc"}, ("docker_engine",)),
    "microvm": ("microvm", {}, ("emulation",)),
    "kubernetes": ("kubernetes", {"runtime_class": "plain"}, ("beside_cluster",)),
}
KEEP_FILES_ONLY = {"docker-runc", "kubernetes"}
# They cannot be frozen, so their fence is a stop. They run with --full.
IN_CLUSTER = {"kubernetes"}
# They differ from another class only in their snapshots, so their other tests run with --full.
SNAPSHOTS_IN_CI = {"docker-runsc"}
SPEC = Spec("default", "", Limits(cpus=1, memory_mb=256, disk_mb=64, processes=64, output_mb=4), {}, True)
COUNTER = "(while :; do echo $((++n)) >> /workspace/count; sleep 0.02; done) >/dev/null 2>&1 &"


class Subject:
    """One session of one driver, with blocking calls."""

    def __init__(self, driver, options, layout, runner):
        self._driver, self.layout, self._run = driver, layout, runner.run
        self.id, self.link, self.broken = uuid.uuid4().hex, None, asyncio.Event()
        self.new_driver()
        can = self._run(self._capabilities(options))
        fields = {"overhead_mb": can.overhead_mb, "keeps_memory": can.keeps_memory}
        self.spec = replace(SPEC, driver=driver, options=options, allow_root=can.allows_root, **fields)

    async def _capabilities(self, options):
        while self._driver in IN_CLUSTER:
            try:
                return await self.runtime.capabilities(options)
            except RuntimeFailure as failure:
                if "being checked" not in str(failure):
                    raise
            await asyncio.sleep(0.2)
        return await self.runtime.capabilities(options)

    def new_driver(self):
        self.disconnect()
        self.runtime = runtime_on(self.layout, self._driver)
        self._run(self.runtime.recover())

    def __getattr__(self, call):
        return lambda *arguments: self._run(getattr(self.runtime, call)(self.id, *arguments))

    def create(self, *arguments):
        (inputs := self.layout.data / "input").mkdir(exist_ok=True)
        (inputs / "given").write_text("given")
        if not (inputs / ".link").is_symlink():
            (inputs / ".link").symlink_to("given")
        return self._run(self.runtime.create(self.id, *arguments, inputs=inputs))

    def read_fenced(self, name):
        draft = Path(tempfile.mkdtemp(dir=self.layout.data))
        self.copy_output(draft, [name], Budget(files=10, bytes=MIB))
        return (draft / "pack").read_text()

    def boot(self):
        origin = self.create(self.spec)
        self.start()
        self.greet()
        return origin

    def greet(self, memory_bytes=256 * MIB):
        async def greet():
            pipe, self.broken = await self.runtime.connect(self.id), asyncio.Event()
            self.link = Link(
                pipe,
                claim=lambda _: None,
                accept=lambda: None,
                on_notice=print,
                on_broken=lambda _: self.broken.set(),
            )
            assert await self.link.handshake(
                {"memory_bytes": memory_bytes, "allow_root": self.spec.allow_root}, 60
            )

        self.disconnect()
        self._run(greet())

    def disconnect(self):
        async def close():
            self.link.close()
            await asyncio.sleep(0)

        if self.link:
            self._run(close())

    def answers(self, seconds=60):
        return self._run(self.link.ping(seconds)) is not None

    def sh(self, script):
        async def run():
            command, output = Transfer(), b""
            self.link.open(
                command, {"type": "command", "argv": ["bash", "-c", script], "user": "user", "stdin": False}
            )
            while data := await command.read():
                output += data
            return output.decode().strip()

        return self._run(run())


def pytest_generate_tests(metafunc):
    test = metafunc.function.__name__
    soak = IN_CLUSTER | (set() if "snapshot" in test else SNAPSHOTS_IN_CI)
    unfit = {
        "restores": KEEP_FILES_ONLY,
        "frozen_sandbox": IN_CLUSTER,
        "behind_the_fence": IN_CLUSTER,
        "cannot_be_frozen": set(CLASSES) - IN_CLUSTER,
        "restore_that_cannot": IN_CLUSTER,
    }
    names = [name for name in CLASSES if not any(name in unfit[word] for word in unfit if word in test)]
    chosen = [pytest.param(name, marks=[pytest.mark.soak] * (name in soak)) for name in names]
    metafunc.parametrize("subject", chosen, indirect=True)


@pytest.fixture
def subject(request):
    driver, options, fixtures = CLASSES[request.param]
    for name in fixtures:
        request.getfixturevalue(name)
    layout = Layout(Path(tempfile.mkdtemp(prefix="stockade-", dir="/var/tmp")), shared_store())
    try:
        with asyncio.Runner() as runner:
            made = Subject(driver, options, layout, runner)
            assert made.spec.keeps_memory == (request.param not in KEEP_FILES_ONLY)
            yield made
            made.disconnect()
            made.destroy()
    finally:
        remove_installation(layout)


def test_the_volume_outlives_a_sandbox_until_it_is_destroyed(subject):
    subject.boot()
    subject.sh("touch /workspace/a ~/b /output/c /tmp/d")
    subject.sh("sudo sh -c 'echo x > /usr/tool; rm /usr/bin/wget; touch /run/gone' 2>/dev/null")
    subject.stop()
    subject.stop()
    assert not subject.inspect().alive
    subject.boot()
    assert subject.sh("ls /workspace/a ~/b /output/c /tmp/d 2>/dev/null | wc -l") == "3"
    lasting = "/usr/tool" if DRIVERS[subject.spec.driver].writable_root else "/usr/bin/wget"
    assert subject.sh("ls /usr/tool /usr/bin/wget /run/gone 2>/dev/null") == lasting
    subject.destroy()
    subject.destroy()
    subject.boot()
    assert subject.sh("ls /workspace") == ""


def test_a_volume_is_never_given_to_two_sandboxes(subject):
    subject.boot()
    with pytest.raises(RuntimeFailure):
        subject.create(subject.spec)
    assert subject.answers()


def test_the_stream_ends_with_the_sandbox(subject):
    subject.boot()
    subject.stop()
    assert not subject.answers()
    assert subject.broken.is_set()


def test_a_new_driver_finds_a_running_sandbox(subject):
    subject.boot()
    subject.sh("sleep 600 >/dev/null 2>&1 &")
    if subject.spec.driver not in IN_CLUSTER:
        subject.freeze()
    subject.new_driver()
    assert subject.inspect().alive
    subject.proceed()
    subject.greet()
    assert subject.sh("pgrep -c sleep") == "1"


def test_a_frozen_sandbox_does_nothing_and_can_be_inspected_and_stopped(subject):
    subject.set_cpu_weight(0.5)
    subject.boot()
    subject.sh(COUNTER)
    subject.freeze()
    subject.set_cpu_weight(0.5)
    subject.answers(0.3)
    before = subject.inspect()
    assert not subject.answers(0.5)
    assert (before.alive, subject.inspect().cpu_seconds) == (True, before.cpu_seconds)
    subject.thaw()
    assert subject.answers()
    subject.freeze()
    subject.stop()
    assert not subject.inspect().alive


def test_output_stands_still_behind_the_fence_and_input_cannot_be_changed(subject):
    subject.boot()
    subject.sh("sudo sh -c 'echo x > /input/given; echo x > /input/new' 2>/dev/null")
    subject.sh(COUNTER.replace("/workspace", "/output") + " until [ -s /output/count ]; do sleep 0.1; done")
    first = subject.read_fenced("count")
    assert not subject.answers(0.3)
    assert first == subject.read_fenced("count") != ""
    subject.thaw()
    assert subject.sh("cat /input/*") == subject.sh("readlink /input/.link") == "given"
    subject.stop()
    assert subject.read_fenced("count").startswith(first)
    subject.boot()


def test_a_sandbox_that_cannot_be_frozen_says_so_and_is_read_only_once_it_has_stopped(subject):
    origin = subject.boot()
    subject.sh("{ echo x > /input/given; echo x > /input/new; } 2>/dev/null")
    subject.sh(COUNTER.replace("/workspace", "/output") + " until [ -s /output/count ]; do sleep 0.1; done")
    for refused in (subject.freeze, lambda: subject.read_fenced("count")):
        with pytest.raises(RuntimeFailure):
            refused()
    assert subject.sh("cat /input/*") == subject.sh("readlink /input/.link") == "given"
    subject.stop()
    assert subject.read_fenced("count") == subject.read_fenced("count") != ""
    with pytest.raises(RuntimeFailure):
        subject.create(subject.spec, origin)
    subject.boot()


def test_a_snapshot_pauses_and_restores_with_nothing_lost_or_repeated(subject, tmp_path):
    origin = subject.boot()
    subject.sh(f"echo scratch > /tmp/file; {COUNTER} sleep 0.3")
    subject.set_cpu_weight(0.5)
    subject.snapshot(tmp_path)
    assert not subject.answers(0.5)
    subject.stop()
    assert subject.create(subject.spec, origin) == origin
    subject.restore(tmp_path)
    subject.greet()
    first = int(subject.sh("wc -l < count"))
    counted = subject.sh(f"until [ $(wc -l < count) -gt {first + 3} ]; do sleep 0.1; done; cat count").split()
    assert counted == [str(number) for number in range(1, len(counted) + 1)]
    assert subject.sh("cat /tmp/file") == "scratch"


def test_a_sandbox_goes_on_after_a_snapshot_that_fails(subject):
    subject.boot()
    subject.sh("sleep 600 >/dev/null 2>&1 &")
    with pytest.raises(RuntimeFailure):
        subject.snapshot(Path("/dev/null/nowhere"))
    subject.proceed()
    assert subject.sh("pgrep -c sleep") == "1"


def test_a_restore_that_cannot_work_fails_and_leaves_the_volume(subject, tmp_path):
    origin = subject.boot()
    subject.sh("echo durable > file")
    subject.stop()
    with pytest.raises(OriginGone):
        subject.create(subject.spec, dict.fromkeys(origin, "sha256:" + "0" * 64))
    subject.create(subject.spec, origin)
    with pytest.raises(RuntimeFailure):
        subject.restore(tmp_path)
    subject.stop()
    subject.boot()
    assert subject.sh("cat file") == "durable"
