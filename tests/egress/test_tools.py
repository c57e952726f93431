"""Real tools in a real sandbox. None is told of a proxy or a certificate, and none has the secret."""

import subprocess
from contextlib import ExitStack

import pytest

from tests.egress import packages, toolbox
from tests.egress.repositories import Git, basic, file_server
from tests.egress.support import BEARER, SECRET, add_credential
from tests.marks import soak
from tests.servers import Server

LOGIN = basic("robot", SECRET)
GREETING = {"/greeting": b"hello"}
NODES = ["node", "later-node"]

FETCH = """'
fetch(process.argv[1], {headers: process.env.AUTH ? {Authorization: process.env.AUTH} : {}})
  .then((reply) => reply.text()).then(console.log)'"""
PYTHON = """-c 'import os, sys, {0}
print({0}.get(sys.argv[1], headers=dict(Authorization=os.environ["AUTH"]) if os.environ["AUTH"] else None).text)'"""
# Each prints the body of the URL that follows it, and sends $AUTH unless that is empty.
CLIENTS = {
    "curl": 'curl -sSf ${AUTH:+-H "Authorization: $AUTH"}',
    "wget": 'wget -qO- ${AUTH:+--header "Authorization: $AUTH"}',
    "requests": f"python {PYTHON.format('requests')}",
    "httpx": f"PYTHONPATH={toolbox.VENV_MODULES} python {PYTHON.format('httpx')}",
    **{node: f"{node} -e {FETCH}" for node in NODES},
}


@pytest.fixture(scope="module")
def servers():
    """`tunnelled` is no credential's host, so the sandbox sees its own certificate."""
    with ExitStack() as running:
        made = {
            "https": file_server("files", [BEARER, LOGIN], GREETING),
            "http": file_server("plain", [BEARER, LOGIN], GREETING, tls=False),
            "tunnelled": file_server("open", [None], GREETING),
            "git": Server(Git, "git", accepted=[LOGIN]),
        }
        yield {name: running.enter_context(server) for name, server in made.items()}


@pytest.fixture(scope="module")
def sandbox(installation, servers):
    logged, owner = len(installation.log), installation.member(installation.tenant())
    for server in servers.values():
        installation.allow(owner.tenant, server)
    hosts = [servers[name].url for name in ("https", "http", "git")]
    rules = f"/egress-rules?tenant={owner.tenant}"
    installation.operator.ok("POST", rules, host="usual-plain.example.com", private=True)
    hosts += ["usual.example.com", "http://usual-plain.example.com"]
    add_credential(owner, servers["https"], hosts=hosts, username="robot")
    # A second one for git's server, whose user name must not get mixed with the first one's secret.
    add_credential(
        owner, servers["git"], name="other", env="OTHER_KEY", username="other", secret="other-secret"
    )
    session = owner.session(credentials=["key", "other"])
    try:
        toolbox.unpack_in(session)
        assert SECRET not in session.sh("env")
        yield session
    finally:
        session.ok("DELETE")
    assert "Traceback" not in installation.log[logged:]


def with_login(server):
    return server.url.replace("://", "://robot:$API_KEY@") if LOGIN in server.accepted else server.url


@pytest.mark.parametrize("way", ["https", "tunnelled", *soak("http")])
@pytest.mark.parametrize("client", CLIENTS)
def test_an_http_client(sandbox, servers, client, way):
    auth = "" if way == "tunnelled" else "Bearer $API_KEY"
    done = sandbox.run(f'export AUTH="{auth}"; {CLIENTS[client]} {servers[way].url}/greeting')
    assert (done["stdout"].strip(), done["stderr"], done["exit_code"]) == ("hello", "", 0)


def test_the_servers_refuse_all_but_the_secret(sandbox, servers):
    for name in ("https", "http", "git"):
        for option in ("", "-u robot:guess"):
            assert sandbox.sh(f"curl -s -w '%{{http_code}}' {option} {servers[name].url}/greeting") == "401"


def test_wget_answers_a_challenge(sandbox, servers):
    assert (
        sandbox.sh(f'wget -qO- --user robot --password "$API_KEY" {servers["https"].url}/greeting') == "hello"
    )


def test_a_server_inside_the_sandbox_is_reached_directly(sandbox):
    sandbox.sh(
        "mkdir site; printf inside > site/index.html; python -m http.server -d site -b 127.0.0.1 8000 >/dev/null 2>&1 &"
        "until curl -s 127.0.0.1:8000; do sleep 0.1; done",
        timeout_seconds=60,
    )
    for client, host in [*((client, "localhost") for client in CLIENTS), ("node", "127.0.0.1")]:
        assert sandbox.sh(f"export AUTH=; {CLIENTS[client]} http://{host}:8000/") == "inside"


@pytest.mark.parametrize("node", NODES)
def test_fetch_fails_on_a_denial(sandbox, node):
    with Server(name="unlisted") as server:
        done = sandbox.run(f"{CLIENTS[node]} {server.url}")
    assert (done["exit_code"], done["denied_hosts"], server.seen) == (1, [server.host], [])
    assert "403" in done["stderr"]


def test_git_clones_and_pushes(sandbox, servers, tmp_path):
    servers["git"].root, url = tmp_path, f"{servers['git'].url}/project.git"
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", tmp_path / "project.git"], check=True)
    # Past 1 MiB, git sends a pack in chunks.
    commit = sandbox.sh(
        f"set -e; git clone -q {url} first; cd first; head -c 3M /dev/urandom > noise; git add noise;"
        "git -c user.name=Robot -c user.email=robot@example.com commit -qm Noise;"
        "git push -q origin HEAD:main; git rev-parse HEAD"
    )
    assert (tmp_path / "project.git/refs/heads/main").read_text().strip() == commit
    assert (
        sandbox.sh(
            f"git clone -q {url} second && cmp first/noise second/noise && git -C second rev-parse HEAD"
        )
        == commit
    )


def test_git_offers_the_placeholder_to_its_own_hosts_only(sandbox):
    def login_for(url):
        printed = sandbox.run("git credential fill", stdin=f"url={url}/team/project.git\n")["stdout"]
        fields = dict(line.split("=", 1) for line in printed.splitlines())
        return fields.get("username"), fields.get("password")

    login = ("robot", sandbox.sh("echo $API_KEY"))
    for url in (
        "https://usual.example.com",
        "https://usual.example.com:443",
        "http://usual-plain.example.com",
    ):
        assert login_for(url) == login
    for url in ("http://usual.example.com", "https://usual.example.com:8443", "https://other.example.com"):
        assert login_for(url) == (None, None)


@pytest.mark.parametrize("way", ["https", *soak("tunnelled")])
@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_a_wheel_is_installed(sandbox, servers, installer, way):
    name = f"{installer.split()[0]}{way}"
    servers[way].files |= packages.python_index(name)
    sandbox.sh(f"{installer} install --target wheels --index-url {with_login(servers[way])}/simple {name}")
    assert sandbox.sh(f"cd wheels; python -c 'import {name}; print({name}.NAME)'") == name


@pytest.mark.parametrize("way", ["https", *soak("tunnelled")])
def test_npm_installs_a_tarball(sandbox, servers, way):
    server, name = servers[way], f"npm-{way}"
    server.files |= packages.npm_registry(name, server.url)
    settings = f"registry={server.url}\n//{servers['https'].authority}/:_authToken=${{API_KEY}}\n"
    script = f"mkdir {name}; cd {name}; cat > .npmrc; echo {{}} > package.json; npm install {name} >&2"
    assert sandbox.sh(f"set -e; {script}; node -p 'require(\"{name}\")'", stdin=settings) == name


@pytest.mark.parametrize("way", ["https", *soak("http")])
def test_apt_installs_packages(sandbox, servers, way, tmp_path):
    # Several, because apt then asks for the next before the last has come.
    names = [f"apt-{way}-{number}" for number in range(3)]
    servers[way].files |= packages.apt_repository(names, tmp_path)
    sandbox.sh(
        f'set -e; echo "deb [trusted=yes] {servers[way].url}/debian ./" | sudo tee /etc/apt/sources.list;'
        f'echo "machine {servers[way].url} login robot password $API_KEY" | sudo tee /etc/apt/auth.conf;'
        f"sudo apt-get update --error-on=any; sudo apt-get install -y {' '.join(names)}"
    )
    assert sandbox.sh(f"cat /opt/apt-{way}-*").split() == names
