from contextlib import contextmanager

import httpx

from tests.client import Session


def queued(client, **fields):
    made = client.ok("POST", "/sessions", wait_seconds=0, **fields)
    assert made["state"] == "queued", made
    return Session(client, made["id"])


def held(client, **fields):
    """A running session that is not preempted."""
    session = client.session(**fields)
    session.ok("PUT", "/hold", seconds=600)
    return session


def usage(stack, client):
    return stack.operator.ok("GET", f"/tenants/{client.tenant}")["usage"]


def set_quota(stack, client, **quota):
    return stack.operator.ok("PATCH", f"/tenants/{client.tenant}", quota=quota)["quota"]


@contextmanager
def operator_pages(stack):
    """Gives a function from a page's path to its HTML."""
    with httpx.Client(base_url=stack.url, trust_env=False, timeout=60) as browser:
        browser.get(stack.cli("login-link", "operator"))
        yield lambda path: browser.get(path).text
