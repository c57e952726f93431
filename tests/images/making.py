"""Layers and OCI images, made by hand so that they can be wrong."""

import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
from functools import cache
from pathlib import Path

from runtimes.images.oci import ARCHITECTURES
from tests import host_programs

OCI = "application/vnd.oci.image"


def entry(name, content=b"", kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = kind, len(content), 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def folder(name, **fields):
    return entry(name, kind=tarfile.DIRTYPE, **fields)


def link(name, target):
    return entry(name, kind=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, linkname=str(target))


def layer(*entries):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for info, content in entries:
            tar.addfile(info, io.BytesIO(content))
    return packed.getvalue()


@cache
def busybox():
    """It has no Python, bash, libc, accounts, /tmp or certificates."""
    program = host_programs.find("busybox")
    applets = set(subprocess.check_output([program, "--list"], text=True).split()) - {"busybox"}
    links = [link(f"bin/{applet}", "busybox") for applet in sorted(applets)]
    return layer(entry("bin/busybox", Path(program).read_bytes()), *links)


def oci_layout(path, *layers, env=(), architecture=None, command=None, entrypoint=None):
    """Gives its reference."""
    (path / "blobs/sha256").mkdir(parents=True)

    def blob(kind, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(content).hexdigest()
        (path / "blobs/sha256" / digest).write_bytes(content)
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    configuration = {
        "os": "linux",
        "architecture": architecture or ARCHITECTURES[platform.machine()],
        "config": {"Env": list(env), "Cmd": command, "Entrypoint": entrypoint},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(x).hexdigest()}" for x in layers]},
    }
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", configuration),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in layers],
    }
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", manifest)]}
    (path / "index.json").write_text(json.dumps(index))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{path}"
