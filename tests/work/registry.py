"""An npm registry's files, made from the packages that scripts/test installs in `packages`."""

import base64
import hashlib
import io
import json
import tarfile
from pathlib import Path

INSTALLED = Path(__file__).with_name("packages")


def _tarball(folder):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=0) as archive:
        archive.add(folder, "package", filter=lambda each: None if "/node_modules" in each.name else each)
    return packed.getvalue()


def files(url, installed=INSTALLED):
    if not (installed / "node_modules").exists():
        raise RuntimeError(f"Run the tests with scripts/test, or first `npm ci` in {installed}.")
    found, listings = {}, {}
    for place in filter(None, json.loads((installed / "package-lock.json").read_text())["packages"]):
        if (installed / place).exists():
            manifest, tarball = (
                json.loads((installed / place / "package.json").read_text()),
                _tarball(installed / place),
            )
            name, version, digest = manifest["name"], manifest["version"], hashlib.sha512(tarball).digest()
            found[path := f"/{name}/-/{version}.tgz"] = tarball
            dist = {"tarball": url + path, "integrity": f"sha512-{base64.b64encode(digest).decode()}"}
            listing = listings.setdefault(
                name, {"name": name, "dist-tags": {"latest": version}, "versions": {}}
            )
            listing["versions"][version] = manifest | {"dist": dist}
    return found | {
        f"/{name.replace('/', '%2f')}": json.dumps(each).encode() for name, each in listings.items()
    }
