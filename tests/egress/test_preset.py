"""The `packages` preset follows the mirrors that the host's own tools are set to use."""

import json
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from runtimes.base.hosts import Destination
from runtimes.gateway import mirrors
from runtimes.images.image_store import ImageStore
from tests.egress import packages, toolbox
from tests.egress.repositories import basic, file_server
from tests.egress.support import SECRET, add_credential
from tests.stack import Stack, shared_store

PASSWORD = "password-of-the-host"


def with_password(url):
    return url.replace("://", f"://host-user:{PASSWORD}@")


@pytest.mark.soak
def test_a_sandbox_installs_from_the_hosts_mirrors_and_never_learns_their_password():
    with (
        file_server(
            "index", [None], packages.python_index("first") | packages.python_index("third")
        ) as index,
        file_server("extra", [None], packages.python_index("second"), tls=False) as extra,
        file_server("registry", [None]) as registry,
    ):
        registry.files |= packages.npm_registry("fourth", registry.url)
        stack = Stack()
        stack.env |= {
            "PIP_INDEX_URL": with_password(f"{index.url}/simple"),
            "PIP_EXTRA_INDEX_URL": f"{extra.url}/simple",
            "NPM_CONFIG_REGISTRY": with_password(registry.url),
        }
        with stack:
            operator, servers = stack.operator, (index, extra, registry)
            rule = operator.ok("POST", "/egress-rules?tenant=default", preset="packages", private=True)
            assert rule["hosts"][:3] == [server.authority for server in servers]
            add_credential(operator, index, hosts=["unused.example.com"])
            session = operator.session(credentials=["key"])
            toolbox.unpack_in(session)

            session.sh("pip install first second && python -c 'import first, second'")
            session.sh("uv venv && uv pip install first second && .venv/bin/python -c 'import first, second'")
            session.sh("npm install fourth && node -e 'require(\"fourth\")'")
            assert {login for server in servers for login in server.authorizations()} == {None}

            index.accepted = [basic("robot", SECRET)]
            assert session.run("pip install third")["exit_code"] != 0
            operator.ok("PATCH", "/credentials/key", hosts=[index.authority], secret=SECRET)
            session.sh(f'echo "machine {index.host} login robot password $API_KEY" > ~/.netrc')
            session.sh("pip install third && uv pip install third")

            told = [
                operator.ok("GET", path) for path in ("/egress-rules?tenant=default", "/events", session.path)
            ]
            stored = b"".join(path.read_bytes() for path in stack.layout.data.glob("stockade.sqlite3*"))
            for text in (json.dumps([rule, told]), session.sh("env"), stack.log, stored.decode("latin-1")):
                assert PASSWORD not in text
                assert "host-user" not in text


@pytest.fixture
def pip_defaults(monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)


def test_pips_default_index_brings_the_host_of_its_files(pip_defaults):
    script = "from pip._internal.models.index import PyPI as p; print(p.netloc, p.file_storage_domain)"
    expected = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert mirrors.discover().destinations[:2] == [Destination(host, 443) for host in expected]


def test_the_images_apt_sources_are_allowed():
    sources = (ImageStore(shared_store()).current_default().rootfs / "etc/apt/sources.list").read_text()
    used = {urlsplit(word).hostname for word in sources.split() if "://" in word}
    assert used <= {to.host for to in mirrors.discover().destinations}


def test_a_password_that_breaks_its_url_is_not_passed_on(pip_defaults, monkeypatch):
    for start in ("", "123"):
        monkeypatch.setenv("PIP_INDEX_URL", f"https://host-user:{start}/{PASSWORD}@index.example.com/simple")
        assert PASSWORD not in repr(mirrors.discover())


def test_a_registry_whose_path_npm_may_mask_is_allowed_and_never_set_wrongly(monkeypatch):
    url = "https://registry.example.com/123e4567-e89b-12d3-a456-426614174000/"
    monkeypatch.setenv("NPM_CONFIG_REGISTRY", url)
    found = mirrors.discover()
    assert Destination("registry.example.com", 443) in found.destinations
    assert found.env.get("NPM_CONFIG_REGISTRY", url) == url
