import subprocess
from pathlib import Path

import pytest

from runtimes.images import default_image, garbage
from runtimes.protocol.client import NodeClient
from runtimes.protocol.node import CollectStore
from tests.images.making import busybox, entry, layer, oci_layout


@pytest.fixture
def own_stack(unstarted_stack):
    with unstarted_stack as stack:
        yield stack


def test_a_session_on_an_image_without_python_or_bash(own_stack, image, store, tmp_path):
    own = layer(
        entry("opt/tools/greet", b"#!/bin/sh\necho $GREETING"),
        entry("etc/passwd", b"node:x:1000:1000::/:/bin/sh"),
    )
    source = oci_layout(
        tmp_path / "old", busybox(), own, env=["PATH=/opt/tools", "GREETING=hi", "HOME=/root"]
    )
    old = image("import", "box", source)["digest"]
    session = own_stack.operator.session(image="box")
    assert session.get()["image_digest"] == old

    assert (
        session.sh("greet; id -un; echo $HOME $SHELL; touch /tmp/a ~/a a /output/a")
        == "hi\nuser\n/home/user /bin/sh"
    )
    volume = f"{own_stack.node_folder(session.id).name}/volume"
    seen_by_a_build = subprocess.check_output(
        [*default_image.IN_NAMESPACES, "cat", "/proc/mounts"], text=True
    )
    assert volume not in seen_by_a_build
    assert volume in Path("/proc/mounts").read_text()
    assert session.sh("sudo id -un; sudo greet") == "root\nhi"
    assert ".stockade/python" not in session.sh("env; sudo env")
    assert "BEGIN CERTIFICATE" in session.sh("head -n 1 $SSL_CERT_FILE")
    refused = session.request("POST", "/commands", json={"command": "true", "shell": "s"})
    assert "needs bash" in refused.text
    terminal = session.terminal()
    terminal.type("echo $(greet)-$((6*7))\n")
    terminal.shows("hi-42")

    session.suspend()
    new = image("import", "box", oci_layout(tmp_path / "new", busybox()))["digest"]
    assert garbage.collect(store.root, print, grace_seconds=0).removed == []
    assert session.sh("ls /tmp; greet") == "a\nhi"

    session.sh("echo mine > /opt/tools/added; rm -r /opt/tools/greet /root", user="root")
    session.suspend()
    store.by_digest(old).rootfs.parent.rename(tmp_path / "lost")
    session.request("POST", "/resume")
    assert "is not on this node" in session.until(state="suspended")["reason_detail"]
    assert session.get()["kept"] == "snapshot"
    own_stack.operator.ok("PATCH", f"/images/{old}", revoked=True)
    warned = session.get()["revocation"]
    assert (warned["code"], warned["blocks_resume"]) == ("image_revoked", False)
    assert "/previous-root" in warned["detail"]
    replaced = session.run(
        "ls; ls -d /opt/tools /root; ls /previous-root/opt/tools; cat /previous-root/opt/tools/added"
    )
    assert replaced["stdout"] == "a\n/root\nadded\nmine\n"
    assert "/previous-root" in replaced["notices"][0]["detail"]
    session.sh("rm -r /previous-root", user="root")
    assert session.get()["image_digest"] == new

    image("rm", "box")
    assert own_stack.operator.post("/sessions?tenant=default", json={"image": "box"}).status_code == 422
    own_stack.operator.ok("PATCH", f"/images/{new}", revoked=True)
    assert session.until(state="suspended")["revocation"]["blocks_resume"]
    assert session.request("POST", "/resume").json()["code"] == "image_revoked"
    session.ok("DELETE")
    NodeClient(own_stack.layout.node_socket).call(CollectStore())
    assert garbage.collect(store.root, print, grace_seconds=0).removed == [{"kind": "image", "digest": new}]

    no_shell = oci_layout(tmp_path / "bare", busybox(), layer(entry("bin/.wh.sh")))
    image("import", "bare", no_shell)
    bare = own_stack.operator.session(image="bare")
    assert bare.run(argv=["id", "-un"], user="root")["stdout"] == "root\n"
    assert "/bin/sh: No such file" in bare.run("true")["stderr"]
    assert "Traceback" not in own_stack.log
