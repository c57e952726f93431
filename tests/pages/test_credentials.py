from playwright.sync_api import expect

from tests.client import Session
from tests.egress.support import BEARER, CURL, SECRET, add_credential
from tests.pages.support import confirm, enter, follow, press, says, shows, state_is
from tests.servers import Server, oauth_server


def fill(page, **values):
    for label, value in values.items():
        page.get_by_label(label.replace("_", " "), exact=True).fill(value)


def test_a_credential_is_added_used_from_the_terminal_and_rotated(stack, visitors, owner, page):
    with Server() as api:
        follow(page, "Credentials")
        says(page, "curl -H")
        follow(page, "New credential")
        expect(page.get_by_label("Share it")).to_have_count(0)
        fill(page, Name="key", Variable="PATH", Hosts=api.authority, Secret=SECRET)
        visitors.expect_status(422)
        press(page, "Add credential")
        expect(page.get_by_label("Variable")).to_have_attribute("aria-invalid", "true")
        expect(page.get_by_label("Hosts")).to_have_value(api.authority)
        says(page, "enter it again")
        assert SECRET not in page.content()
        fill(page, Variable="API_KEY", Secret=SECRET)
        press(page, "Add credential")
        says(page, f"No rule allows {api.authority}, so sessions cannot reach it. Ask a manager")
        stack.allow(owner.tenant, api)

        follow(page, "Sessions")
        follow(page, "With options…")
        page.get_by_label("key, in API_KEY").check()
        page.get_by_label("Only some hosts").check()
        fill(page, Hosts="other.example.com")
        press(page, "Create session")
        says(page, "this list can only narrow them")
        fill(page, Hosts=api.host)
        press(page, "Create session")
        shows(page, "/workspace")
        expect(page.locator("#facts")).to_contain_text("key API_KEY")
        expect(page.locator("#facts")).to_contain_text(f"Only {api.host}")
        enter(page, f'echo "$API_KEY got $({CURL} {api.url})"')
        shows(page, "got ok")
        shows(page, "stockade_")
        assert api.authorizations() == [BEARER]
        session = Session(owner, page.url.rpartition("/")[2])

        follow(page, "Credentials")
        follow(page, "Rotate or edit key")
        assert SECRET not in page.content()
        fill(page, Hosts=f"{api.authority}\nother.example.com")
        press(page, "Save")
        says(page, "It is required again when hosts changes.")
        fill(page, Secret="the-next-secret")
        press(page, "Save")
        says(page, "Saved key.")
        session.sh(f"{CURL} {api.url}")
        assert api.authorizations(1) == ["Bearer the-next-secret"]


def test_the_fingerprint_of_a_form_does_not_depend_on_its_secret(owner, page):
    page.goto(f"/tenants/{owner.tenant}/credentials/new")
    form = {
        name: page.locator(f"[name={name}]").first.input_value() for name in ("csrfmiddlewaretoken", "once")
    }
    form |= {"name": "key", "env": "API_KEY", "hosts": "api.example.com", "kind": "static"}
    for secret in ("one", "another"):
        assert page.request.post(page.url, form=form | {"secret": secret}, max_redirects=0).status == 302
    assert len(owner.ok("GET", "/credentials")["items"]) == 1


def test_a_session_says_what_was_withdrawn_while_it_slept(stack, owner, page, session):
    with Server() as api:
        stack.allow(owner.tenant, api)
        add_credential(owner, api)
        page.goto(f"{session.path}/settings")
        page.get_by_label("key, in API_KEY").check()
        press(page, "Save")
        says(page, "Saved.")
        assert (session.get()["credentials"], session.get()["egress"]) == (["key"], None)
        press(page, "Suspend")
        state_is(page, "Suspended")

        follow(page, "Credentials")
        press(page, "Revoke key")
        confirm(page, "Revoke")
        says(page, "No credentials yet")
        page.goto(session.path)
        says(page, "The credential key was withdrawn. The variable API_KEY will not work when it resumes.")
        press(page, "Resume")
        says(page, "The session resumed without key.")
        expect(page.locator("#facts")).to_contain_text("Withdrawn: key")
        session.run(f"{CURL} {api.url}")
        assert BEARER not in api.authorizations()


def test_a_failing_renewal_shows_with_its_cause_until_it_is_mended(stack, owner, page):
    with oauth_server(lifetime=3600) as server:
        stack.allow(owner.tenant, server)
        page.goto(f"/tenants/{owner.tenant}/credentials/new")
        fill(page, Name="key", Variable="API_KEY", Hosts=server.authority, Secret="of the other kind")
        page.get_by_label("OAuth 2").check()
        fill(page, Token_URL=f"{server.url}/token", Client_ID="client", Client_secret="mistyped")
        press(page, "Add credential")
        cause = "The token server answered 401 with invalid_client"
        says(page, f"Token renewal is failing. {cause}")

        session = owner.session(credentials=["key"])
        page.goto(session.path)
        says(page, f"The credential key cannot be renewed. {cause}")
        follow(page, "See Credentials")
        follow(page, "Rotate or edit key")
        fill(page, Client_secret="client-secret-value")
        press(page, "Save")
        says(page, "Saved key.")
        expect(page.locator("main")).not_to_contain_text("failing")
        session.sh(f"{CURL} {server.url}")
        assert server.statuses == [200]


def test_a_managers_save_keeps_the_owners_credential_which_they_may_only_revoke(stack, owner, page):
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}/members/{owner.username}", role="manager")
    member = stack.member(owner.tenant)
    member.ok("POST", "/credentials", name="key", env="API_KEY", hosts=["api.example.com"], secret=SECRET)
    session = member.session(credentials=["key"], egress=[])
    page.goto(f"{session.path}/settings")
    fill(page, Name="renamed")
    press(page, "Save")
    says(page, "Saved.")
    assert session.until(name="renamed", credentials=["key"], egress=[])

    follow(page, "Credentials")
    expect(page.locator("td.actions > *")).to_have_text(["Revoke"])
    assert page.request.get(f"{page.url}/{member.username}/key").status == 403
    press(page, "Allow api.example.com:443")
    says(page, "A rule now allows api.example.com:443")
    expect(page.locator("main")).not_to_contain_text("No rule allows")


def test_a_preset_adds_its_rule_and_a_denied_request_is_allowed_once_and_for_good(
    stack, owner, page, operator_page
):
    with Server() as api:
        page.goto(f"/tenants/{owner.tenant}/credentials/new")
        follow(page, "Anthropic")
        page.get_by_text("Variable, hosts and limits").click()
        expect(page.get_by_label("Variable")).to_have_value("ANTHROPIC_API_KEY")
        fill(page, Secret=SECRET, Hosts=api.authority)
        press(page, "Add credential")
        limits = "GET, POST on /v1/messages/**, /v1/models/**"
        says(page, f"Ask a manager to allow it. The rule needs only {limits}.")
        press(page, "Test anthropic")
        says(page, f"The test failed. No rule allows {api.authority}")

        operator = operator_page
        operator.goto(f"/tenants/{owner.tenant}/credentials")
        press(operator, f"Allow {api.authority}")
        says(operator, f"A rule now allows {api.authority}, for {limits}.")
        follow(operator, "Network")
        fill(operator, Host=api.host, Port=str(api.port), Methods="get", Paths="/v1/models")
        operator.get_by_label("Allow private").check()
        press(operator, "Add rule")
        says(operator, "Only GET on /v1/models")
        press(page, "Test")
        says(page, f"It works. GET {api.authority}/v1/models answered 200.")
        assert [seen["X-Api-Key"] for seen in api.seen] == [SECRET]

        session = owner.session()
        put, request = f"curl -s -X PUT '{api.url}/<b>x'", f"PUT {api.authority}/<b>x"
        assert "not permitted" in session.sh(put)
        operator.goto(session.path)
        expect(operator.locator("#refused")).to_contain_text(
            f"Denied: {request}. The closest rule is the one"
        )
        press(operator, f"Allow once: {request}")
        confirm(operator, "Allow once")
        says(operator, "Allowed once.")
        expect(operator.locator("#refused")).to_have_count(0)
        assert session.sh(put) == "ok"
        assert "not permitted" in session.sh(put)
        follow(operator, "Network")
        press(operator, f"Allow {request}")
        confirm(operator, "Allow")
        says(operator, "Now allowed")
        assert session.sh(f"{put}; {put}") == "okok"
