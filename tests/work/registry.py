"""An npm registry's files, made from the packages that scripts/test installs in `packages`."""

import base64
import hashlib
import io
import json
import tarfile
from pathlib import Path

INSTALLED = Path(__file__).with_name("packages")


def _tarball(folder):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        archive.add(folder, "package", filter=lambda each: None if "/node_modules" in each.name else each)
    return packed.getvalue()


def files(url):
    if not (INSTALLED / "node_modules").exists():
        raise RuntimeError(f"Run the tests with scripts/test, or first `npm ci` in {INSTALLED}.")
    found, listings = {}, {}
    for place in filter(None, json.loads((INSTALLED / "package-lock.json").read_text())["packages"]):
        if (INSTALLED / place).exists():
            manifest, tarball = (
                json.loads((INSTALLED / place / "package.json").read_text()),
                _tarball(INSTALLED / place),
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
