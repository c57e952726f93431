"""Allow is offered only where it helps."""

from playwright.sync_api import expect

from tests.client import eventually
from tests.pages.support import follow, press, says
from tests.pages.test_network import promote
from tests.servers import Server


def add_rule(page, host):
    page.get_by_label("Host").fill(host)
    press(page, "Add rule")


def rules(owner):
    return [(rule["host"], rule["private"]) for rule in owner.ok("GET", "/egress-rules")["items"]]


def test_a_credential_for_a_private_host_asks_for_the_operator(stack, owner, page):
    promote(stack, owner)
    hosts = ["wiki.internal", "api.example.com"]
    owner.ok("POST", "/credentials", name="wiki", env="WIKI", secret="a-long-enough-secret", hosts=hosts)
    follow(page, "Credentials")
    says(page, "only the operator can allow")
    expect(page.get_by_role("button", name="Allow")).to_have_accessible_name("Allow api.example.com:443")


def test_a_denial_says_what_it_needs_and_no_rule_is_added_twice(stack, owner, page, session):
    promote(stack, owner)
    with Server(tls=False) as api:
        local = f"127.0.0.1:{api.port}"
        session.run(f"curl -s --noproxy '' http://{local}; curl -s {api.url}")
        eventually(lambda: len(owner.ok("GET", "/egress-denials")["items"]) == 2)
    follow(page, "Network")
    private, public = (page.locator("#denials tr", has_text=place) for place in (local, api.authority))
    expect(private).to_contain_text("only the operator can allow")
    expect(private.get_by_role("button")).to_have_count(0)

    session.ok("PATCH", egress=[])
    page.reload()
    expect(public).to_contain_text("Once a rule allows it, the session's owner can add it")
    expect(public.get_by_role("button")).to_have_count(0)
    session.ok("PATCH", egress=None)
    page.reload()

    owner.ok("POST", "/egress-rules", host="*.example.com", port=api.port)
    press(public, f"Allow {api.authority}")
    says(page, f"A rule already allows {api.authority}. Nothing was changed.")
    add_rule(page, "docs.example.com")
    add_rule(page, "DOCS.example.com")
    says(page, "There is already a rule for docs.example.com.")
    add_rule(page, "wiki.internal")
    says(page, "There is a rule for wiki.internal, but sessions cannot reach it.")

    stack.operator.ok("POST", f"/egress-rules?tenant={owner.tenant}", host="wiki.internal", private=True)
    add_rule(page, "wiki.internal")
    assert sorted(rules(owner)) == [
        ("*.example.com", False),
        ("docs.example.com", False),
        ("wiki.internal", True),
    ]
