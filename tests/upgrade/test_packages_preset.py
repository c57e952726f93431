"""A preset from when it allowed any request, and a session that has slept since its mirror was tunnelled."""

import hashlib
import io
import json
import shutil
import tarfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote

import pytest

from tests import builds
from tests.egress import packages, toolbox
from tests.egress.repositories import Files
from tests.servers import Server
from tests.stack import Stack
from tests.upgrade.release import running_release


class Mirror(Files):
    def serve(self, url, body):
        if self.command not in ("GET", "HEAD"):
            self.server.written.append(url.path)
            return self.reply(200, {}, Content_Type="application/json")
        return super().serve(url._replace(path=unquote(url.path)), body)


def conda_channel(name):
    index = {
        "name": name,
        "version": "1.0",
        "build": "0",
        "build_number": 0,
        "depends": [],
        "subdir": "noarch",
    }
    package, file = io.BytesIO(), f"{name}-1.0-0.tar.bz2"
    with tarfile.open(fileobj=package, mode="w:bz2") as archive:
        for path, text in {"info/index.json": json.dumps(index), "info/files": name, name: name}.items():
            member = tarfile.TarInfo(path)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    digest = hashlib.sha256(package.getvalue()).hexdigest()
    listing = {"packages": {file: index | {"size": len(package.getvalue()), "sha256": digest}}}
    return {
        "/conda/noarch/repodata.json": json.dumps(listing).encode(),
        f"/conda/noarch/{file}": package.getvalue(),
    }


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_it_still_installs_and_no_longer_publishes(tmp_path):
    with ExitStack() as running:
        mirror = running.enter_context(Server(Mirror, "mirror", accepted=[None], files={}, written=[]))
        mirror.files |= packages.python_index("first") | packages.python_index("second")
        mirror.files |= packages.npm_registry("@scope/third", mirror.url)
        mirror.files |= packages.apt_repository(["fourth"], tmp_path) | conda_channel("fifth")
        running.push(stack := Stack(RUNSC=builds.debians().binary))
        stack.env = {
            name: value for name, value in stack.env.items() if name.lower() != "npm_config_registry"
        }
        stack.env |= {
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_INDEX_URL": f"{mirror.url}/simple",
            "PIP_EXTRA_INDEX_URL": "",
            "NPM_CONFIG_REGISTRY": f"{mirror.url}/",
        }
        with running_release(stack, 2, tmp_path) as operator:
            stack.start()
            rule = operator.ok("POST", "/egress-rules?tenant=default", preset="packages", private=True)
            assert rule["hosts"][0] == mirror.authority
            session = operator.session()
            toolbox.unpack_in(session)
            session.request(
                "PUT", "/files?path=/workspace/mamba", content=Path(shutil.which("micromamba")).read_bytes()
            )
            session.sh(f"x=kept; chmod +x mamba; curl -fsS -X PUT {mirror.url}/before", shell="s")
            session.suspend()
            stack.stop()
        stack.start()

        assert session.sh("echo $x", shell="s") == "kept"
        for script in (
            "pip install first && python -c 'import first'",
            "uv venv && uv pip install second && .venv/bin/python -c 'import second'",
            "npm init -y && npm install --no-audit @scope/third && node -e 'require(\"@scope/third\")'",
            "npm audit",
            f"echo 'deb [trusted=yes] {mirror.url}/debian ./' | sudo tee /etc/apt/sources.list",
            "sudo apt-get update --error-on=any && sudo apt-get install -y fourth && cat /opt/fourth",
            f"./mamba create -y -r $PWD/root -p $PWD/env -c {mirror.url}/conda fifth && cat env/fifth",
            f"curl -fO {mirror.url}/files/first-1.0-py3-none-any.whl",
        ):
            session.sh(script, shell="s")
        for script in (
            f"npm publish --//{mirror.authority}/:_authToken=token",
            f"uv publish --publish-url {mirror.url}/legacy/ --token token first-*.whl",
        ):
            refused = session.run(script)
            assert (refused["exit_code"] != 0, "403" in refused["stderr"]) == (True, True), refused
        assert mirror.written == ["/before", "/-/npm/v1/security/advisories/bulk"]
        assert "Traceback" not in stack.log
