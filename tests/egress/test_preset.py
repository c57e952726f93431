"""The `packages` preset follows the mirrors that the host's own tools are set to use."""

import gzip
import json
import posixpath
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from runtimes.base.hosts import Destination
from runtimes.gateway import mirrors
from runtimes.images.apt_sources import Distribution, for_guests, parse_one_line
from runtimes.images.image_store import ImageStore
from tests.egress import packages, toolbox
from tests.egress.repositories import Files, basic
from tests.egress.support import add_credential
from tests.servers import Server
from tests.stack import Stack, shared_store

PASSWORD, IN_QUERY = "password-of-the-host", "Query0token0123456789"
# One too short to be told from a word, and one that npm masks.
PIP_TOKEN, NPM_TOKEN, APT_TOKEN = "Tok3n-pip", "123e4567-e89b-12d3-a456-426614174000", "apt-token-0123456789"
LOGIN = basic("host-user", PASSWORD)
SECRETS = (PASSWORD, LOGIN.split()[1], IN_QUERY, PIP_TOKEN, NPM_TOKEN, APT_TOKEN)


def with_password(url):
    return url.replace("://", f"://host-user:{PASSWORD}@")


class Mirror(Files):
    """Its errors repeat the request, its pages come in gzip, and it adds a missing slash by a redirect."""

    def serve(self, url, body):
        files = self.server.files
        if f"{url.path}/" in files:
            self.reply(301, Location=f"{self.server.url}{url.path}/")
        elif url.query != self.server.query or posixpath.normpath(url.path) not in map(
            posixpath.normpath, files
        ):
            self.reply(404, f"No {self.path.replace('/', ' ')} for {self.headers}".encode())
        elif url.path.endswith("/") and "gzip" in self.headers.get("Accept-Encoding", ""):
            self.reply(200, gzip.compress(files[url.path]), Content_Type="text/html", Content_Encoding="gzip")
        else:
            super().serve(url, body)


def mirror(name, accepted, query="", **options):
    return Server(Mirror, name, accepted=accepted, files={}, query=query, **options)


def under(prefix, files):
    return {prefix + path: content for path, content in files.items()}


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    """An installation whose pip, npm and apt use mirrors with secrets, and a session under the preset."""
    scratch = tmp_path_factory.mktemp("mirrors")
    with (
        mirror("index", [LOGIN]) as index,
        mirror("extra", [None], f"key={IN_QUERY}", tls=False) as extra,
        mirror("registry", [LOGIN]) as registry,
        mirror("apt", [LOGIN], tls=False) as apt,
    ):
        top = f"/{PIP_TOKEN}"
        index.files |= under(top, packages.python_index("relative") | packages.python_index("absolute"))
        page = index.files[f"{top}/simple/absolute/"].replace(
            b"../..", with_password(index.url + top).encode()
        )
        # Longer than the gateway reads ahead.
        index.files[f"{top}/simple/absolute/"] = b"<!-- %s -->" % (b" " * 2**21) + page
        extra.files |= packages.python_index("queried")
        extra.files["/simple/queried/"] = extra.files["/simple/queried/"].replace(
            b"#", f"?{extra.query}#".encode()
        )
        registry.files |= under(
            f"/{NPM_TOKEN}", packages.npm_registry("fourth", f"{registry.url}/{NPM_TOKEN}")
        )

        distribution, flat = Distribution.of_host(), packages.apt_repository(["fifth"], scratch)
        arch = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
        listing = f"/dists/{distribution.codename}/main/binary-{arch}/Packages"
        apt.files |= under(
            f"/{APT_TOKEN}/debian",
            {listing: flat["/debian/Packages"], "/fifth.deb": flat["/debian/fifth.deb"]},
        )
        source = f"deb {with_password(apt.url)}/{APT_TOKEN}/debian {distribution.codename} main"
        (scratch / "sources.list").write_text(source)
        (scratch / "npmrc").write_text(f"registry={with_password(registry.url)}/{NPM_TOKEN}/")

        stack = Stack()
        stack.env = {
            name: value for name, value in stack.env.items() if name.lower() != "npm_config_registry"
        } | {
            "PIP_INDEX_URL": with_password(f"{index.url}{top}/simple"),
            "PIP_EXTRA_INDEX_URL": f"{extra.url}/simple?{extra.query}",
            "NPM_CONFIG_USERCONFIG": str(scratch / "npmrc"),
            "TEST_APT_FOLDER": str(scratch),
        }
        with stack:
            rule = stack.operator.ok("POST", "/egress-rules?tenant=default", preset="packages", private=True)
            assert rule["hosts"] == [server.authority for server in (index, extra, registry, apt)]
            (in_image,) = for_guests(list(parse_one_line(source)), distribution)
            yield SimpleNamespace(
                stack=stack, session=stack.operator.session(), index=index, apt=apt, source=in_image
            )


def test_pip_installs_through_mirrors_whose_pages_repeat_their_secrets(mirrored):
    said = mirrored.session.sh("pip install -vv relative absolute queried 2>&1")
    mirrored.session.sh("python -c 'import relative, absolute, queried'")
    assert not [secret for secret in SECRETS if secret in said]


def test_the_preset_allows_downloads_and_audits_only(mirrored):
    requests = {
        "${NPM_CONFIG_REGISTRY}@scope%2fname": "",
        "${NPM_CONFIG_REGISTRY}-/npm/v1/security/advisories/bulk --json {}": "",
        "${NPM_CONFIG_REGISTRY}-/npm/v1/security/../../../x --path-as-is -d x": "not_permitted",
        "${NPM_CONFIG_REGISTRY}fourth -X PUT": "not_permitted",
        "$PIP_INDEX_URL -F content=x": "not_permitted",
    }
    options = "-so /dev/null -w '%header{stockade-denied},'"
    said = mirrored.session.sh("curl " + " --next ".join(f"{options} {each}" for each in requests))
    assert said.split(",")[:-1] == list(requests.values())


def test_apt_follows_the_hosts_mirror_and_needs_no_update(mirrored):
    """The image was built from another mirror."""
    source, session, seen = mirrored.source, mirrored.session, mirrored.apt.seen
    session.sh(
        "echo 'APT::Get::AllowUnauthenticated 1; Acquire::AllowInsecureRepositories 1;' > /etc/apt/apt.conf",
        user="root",
    )

    def asks_the_mirror(before):
        count = len(seen)
        session.sh(f"{before}; sudo apt show fifth")
        return len(seen) > count

    assert APT_TOKEN not in session.sh("sudo apt-get install -y fifth 2>&1")
    assert session.sh("cat /opt/fifth /etc/apt/sources.list") == f"fifth\n{source.line()}"
    assert not asks_the_mirror("true")
    assert asks_the_mirror("sudo touch -d '90 days ago' /var/lib/apt/updated /etc/apt/sources.list*")
    assert asks_the_mirror("echo '# mine' | sudo tee -a /etc/apt/sources.list")
    assert session.sh("tail -n 1 /etc/apt/sources.list") == "# mine"


@pytest.mark.soak
def test_npm_and_uv_install_through_them(mirrored):
    session = mirrored.session
    toolbox.unpack_in(session)
    session.sh("npm install fourth && node -e 'require(\"fourth\")'")
    assert "/stockade-npm1-1/fourth/-/" in session.sh("cat package-lock.json")
    session.sh("uv venv && uv pip install queried && .venv/bin/python -c 'import queried'")


def test_no_secret_shows_in_a_sandbox_a_reply_a_log_or_the_database(mirrored):
    stack, session = mirrored.stack, mirrored.session
    stack.cli("rotate-key")
    urls = (
        "$PIP_INDEX_URL/absolute",
        "$PIP_INDEX_URL/missing/",
        "$PIP_EXTRA_INDEX_URL/queried/",
        "${NPM_CONFIG_REGISTRY}fourth",
    )
    fetched = session.sh(f"curl -siL {' '.join(urls)} | tr -s ' '")
    for wanted in (
        "301 Moved",
        "/stockade-pip1-1/files/absolute",
        "No stockade-pip1-1 simple missing",
        "?key=stockade-pip2-query1#",
        "/stockade-npm1-1/fourth/-/",
    ):
        assert wanted in fetched
    told = [
        stack.operator.ok("GET", path) for path in ("/egress-rules?tenant=default", "/events", session.path)
    ]
    stored = b"".join(path.read_bytes() for path in stack.layout.data.glob("stockade.sqlite3*"))
    for text in (fetched, json.dumps(told), session.sh("env"), stack.log, stored.decode("latin-1")):
        assert not [secret for secret in SECRETS if secret in text]


@pytest.mark.soak
def test_only_the_operator_lends_a_login(mirrored):
    stack, index = mirrored.stack, mirrored.index
    manager = stack.member(stack.tenant(), "manager")
    refused = manager.post("/egress-rules", json={"preset": "packages"}).json()
    assert (refused["code"], index.authority in refused["detail"]) == ("private_mirrors", True)
    for host in stack.operator.ok("GET", "/egress-rules?tenant=default")["items"][0]["hosts"]:
        name, port = host.split(":")
        stack.allow(manager.tenant, SimpleNamespace(host=name, port=int(port)))
    manager.ok("POST", "/egress-rules", preset="packages")
    add_credential(manager, index, secret=PASSWORD)
    session, status = (
        manager.session(credentials=["key"]),
        "curl -so /dev/null -w %{http_code} $PIP_INDEX_URL/relative/",
    )
    assert (session.sh(status), session.sh(f"{status} -u host-user:$API_KEY")) == ("401", "200")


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
        found = mirrors.discover()
        assert PASSWORD not in repr(found)
        assert "PIP_INDEX_URL" not in found.env
