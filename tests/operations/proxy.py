"""A real nginx on loopback, running deploy/nginx*.conf with only their addresses and files replaced."""

import socket
import ssl
import subprocess
from contextlib import contextmanager

import httpx

from tests import host_programs
from tests.client import Client, eventually
from tests.servers import CA
from tests.stack import ROOT, free_port

PREVIEW_DOMAIN = "previews.example.net"
MAIN = """daemon off; master_process off; pid nginx.pid; events {}
http {
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    access_log off;
    include stockade.conf;
}
"""


class Proxy:
    def __init__(self):
        self.port, self.plain_port = free_port(), free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        # For a browser that resolves these names to loopback.
        self.named_url = f"https://stockade.example.com:{self.port}"
        self.tls = ssl.create_default_context()
        # TLS 1.3 sends tickets after the handshake. The websocket client's thread reads them while another
        # writes the request, which OpenSSL does not allow.
        self.tls.maximum_version = ssl.TLSVersion.TLSv1_2
        CA.configure_trust(self.tls)

    @contextmanager
    def in_front_of(self, stack, preferred=None):
        """`preferred` is another web process, which gets every request while it lives."""
        program = host_programs.find("nginx")
        self.stack, self.folder = stack, stack.layout.data / "nginx"
        self._configure(
            f"{preferred.port}; server 127.0.0.1:{stack.port} backup" if preferred else stack.port
        )
        command = [program, "-p", self.folder, "-c", "nginx.conf", "-e", "error.log"]
        with subprocess.Popen(command) as nginx:
            try:
                eventually(lambda: nginx.poll() is not None or self._listens())
                assert nginx.poll() is None, (self.folder / "error.log").read_text()
                yield
            finally:
                nginx.kill()

    def _configure(self, upstream):
        self.folder.mkdir(exist_ok=True)
        for prefix, name in (("", "127.0.0.1"), ("previews-", f"*.{PREVIEW_DOMAIN}")):
            certificate = CA.issue_cert(name)
            certificate.cert_chain_pems[0].write_to_path(self.folder / f"{prefix}fullchain.pem")
            certificate.private_key_pem.write_to_path(self.folder / f"{prefix}privkey.pem")
        text = "".join((ROOT / "deploy" / name).read_text() for name in ("nginx.conf", "nginx-previews.conf"))
        for example, ours in {
            "listen 80;": f"listen 127.0.0.1:{self.plain_port};",
            "listen 443 ": f"listen 127.0.0.1:{self.port} ",
            "127.0.0.1:8000;": f"127.0.0.1:{upstream};",
            "https://stockade.example.com": self.url,
            "/etc/stockade/tls": self.folder,
            "/var/log/nginx": self.folder,
        }.items():
            assert example in text
            text = text.replace(example, str(ours))
        (self.folder / "stockade.conf").write_text(text)
        (self.folder / "nginx.conf").write_text(MAIN)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def browser(self):
        return httpx.Client(base_url=self.url, verify=self.tls, trust_env=False, timeout=60)

    def member(self):
        """Someone in a new tenant, whose calls all go through the proxy."""
        return self.like(self.stack.member(self.stack.tenant()))

    def like(self, direct):
        return Client(self.url, direct.token, direct.username, direct.tenant, direct.token_id, tls=self.tls)
