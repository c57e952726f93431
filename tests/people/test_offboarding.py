import pytest

from sessions.core.actors import SYSTEM
from sessions.models import Credential, Event, Invitation, Share, User
from sessions.people import sharing
from tests.people.conftest import PASSWORD

ROUTE, PAGE = "/users/manager/offboarding", "/admin/users/manager/offboard"


@pytest.fixture
def sessions(cast):
    """The manager holds one of everything, and a session in a tenant that they have already left."""
    api = cast.api("manager")
    for name, shared in (("own-key", False), ("team-key", True)):
        body = {"name": name, "env": "KEY", "hosts": ["api.example.com"], "secret": "s", "shared": shared}
        assert api("POST", "/credentials", body).status_code == 201
    api("POST", "/tenants/acme/invitations", {"role": "member", "note": "a friend"})
    sharing.share_session(cast.session("member"), "manager", "watch", actor=SYSTEM)
    return cast.session("manager"), cast.session("manager", "rival")


def owners(sessions):
    return [User.objects.get(sessions=session).name for session in sessions]


def test_it_shows_what_it_will_touch_and_then_touches_that(cast, sessions):
    browser, trail = cast.browser("operator"), Event.objects.count()
    held = cast.api("operator")("GET", ROUTE).json()
    assert {kind: len(items) for kind, items in held.items()} == dict.fromkeys(held, 1) | {"sessions": 2}
    shown = browser.get(PAGE).text
    for text in ("only manager", "2 sessions", "1 token", "own-key", "team-key", "1 share", "a friend"):
        assert text in shown
    assert Event.objects.count() == trail

    theirs = cast.browser("manager")
    assert browser.post(PAGE, {"recipient_rival": "outsider"}).status_code == 302
    assert cast.last_event() == ("user_offboarded", "operator", True)
    assert owners(sessions) == ["manager", "outsider"]
    assert [credential.name for credential in Credential.objects.all()] == ["team-key"]
    assert (Share.objects.count(), Invitation.objects.count()) == (0, 0)
    browser.post("/admin/users/manager/activate")
    person = User.objects.get(username="manager")
    assert (person.is_active, person.check_password(PASSWORD), person.memberships.count()) == (True, False, 0)
    assert cast.api("manager")("GET", "/me").status_code == 401
    assert theirs.get("/account").status_code == 302


def test_it_is_all_or_nothing_and_for_the_operator(cast, sessions):
    api = cast.api("operator")
    for wrong in ({"rival": "member"}, {"rival": "manager"}, {"nowhere": "member"}):
        assert api("POST", ROUTE, {"transfer_to": {"acme": "ci"} | wrong}).status_code == 422
    assert cast.api("manager")("POST", "/users/member/offboarding", {}).status_code == 403
    assert api("POST", "/users/operator/offboarding", {}).status_code == 409
    assert (owners(sessions), Credential.objects.count()) == (["manager", "manager"], 2)
    assert (
        api("POST", ROUTE, {"transfer_to": {"acme": "ci"}, "revoke_shared": True}).json()["active"] is False
    )
    assert (owners(sessions), Credential.objects.count()) == (["ci", "manager"], 0)
