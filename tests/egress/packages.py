"""Tiny packages, and the repositories that offer them, each as a mapping from path to content."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import zipfile


def python_index(name):
    """A simple index at /simple, with one wheel. Its module has its own name in NAME."""
    info, wheel = f"{name}-1.0.dist-info", io.BytesIO()
    members = {
        f"{name}.py": f"NAME = {name!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*members, f"{info}/RECORD"))
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in members.items():
            archive.writestr(path, text)
    file, digest = f"{name}-1.0-py3-none-any.whl", hashlib.sha256(wheel.getvalue()).hexdigest()
    page = f'<!DOCTYPE html><a href="../../files/{file}#sha256={digest}">{file}</a>'
    return {f"/simple/{name}/": page.encode(), f"/files/{file}": wheel.getvalue()}


def npm_registry(name, url):
    """One package, which exports its own name."""
    manifest, tarball = {"name": name, "version": "1.0.0"}, io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        for path, text in {
            "package.json": json.dumps(manifest),
            "index.js": f"module.exports = {name!r}",
        }.items():
            member = tarfile.TarInfo(f"package/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    path, digest = f"/{name}/-/{name}-1.0.0.tgz", hashlib.sha512(tarball.getvalue()).digest()
    dist = {"tarball": url + path, "integrity": f"sha512-{base64.b64encode(digest).decode()}"}
    listing = {
        "name": name,
        "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": manifest | {"dist": dist}},
    }
    return {f"/{name}": json.dumps(listing).encode(), path: tarball.getvalue()}


def apt_repository(names, scratch):
    """A flat, unsigned repository at /debian. Each package has its own name in /opt/NAME."""
    files, stanzas = {}, []
    for name in names:
        control = f"Package: {name}\nVersion: 1.0\nArchitecture: all\nMaintainer: Nobody <nobody@example.com>\nDescription: Tiny\n"
        for path, text in {"DEBIAN/control": control, f"opt/{name}": f"{name}\n"}.items():
            (scratch / name / path).parent.mkdir(parents=True)
            (scratch / name / path).parent.chmod(0o755)
            (scratch / name / path).write_text(text)
        subprocess.run(["dpkg-deb", "--build", name], cwd=scratch, check=True, capture_output=True)
        deb = files[f"/debian/{name}.deb"] = (scratch / f"{name}.deb").read_bytes()
        digest = hashlib.sha256(deb).hexdigest()
        stanzas.append(f"{control}Filename: {name}.deb\nSize: {len(deb)}\nSHA256: {digest}\n")
    return files | {"/debian/Packages": "\n".join(stanzas).encode()}
