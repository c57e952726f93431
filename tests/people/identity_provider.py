"""Runs oidc-provider on loopback."""

import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.servers import CA

TRUST = ssl.create_default_context(cadata=CA.cert_pem.bytes().decode())


class Provider:
    def __init__(self, issuer):
        self.issuer = issuer
        self.settings = {
            "OIDC_ISSUER": issuer,
            "OIDC_CLIENT_ID": "stockade",
            "OIDC_CLIENT_SECRET": "the client's secret",
        }
        self.reset()

    def reset(self):
        self._state = {"accounts": {}}
        self.set()

    def set(self, **state):
        self._state |= state
        httpx.post(f"{self.issuer}/control", json=self._state, trust_env=False, verify=TRUST)

    def knows(self, subject, **claims):
        self.set(accounts=self._state["accounts"] | {subject: {"preferred_username": subject} | claims})

    def forgets(self, subject):
        del self._state["accounts"][subject]
        self.set()

    def authorize(self, url, subject):
        """Sign in at the provider, in a new browser. Returns the address to which it sends that back."""
        with httpx.Client(trust_env=False, verify=TRUST) as browser:
            while url.startswith(self.issuer):
                response = browser.get(url)
                if response.status_code == 200:
                    response = browser.post(url, data={"who": subject})
                assert response.is_redirect, response.text
                url = str(response.next_request.url)
        return url


@contextmanager
def identity_provider(console_url):
    command = [
        "node",
        Path(__file__).with_name("provider") / "server.js",
        f"{console_url}/login/sso/callback",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdin.write(CA.issue_cert("localhost").private_key_and_cert_chain_pem.bytes().decode())
            process.stdin.close()
            issuer = process.stdout.readline().strip()
            assert issuer, "The provider did not start. scripts/test installs it."
            yield Provider(issuer)
        finally:
            process.kill()
