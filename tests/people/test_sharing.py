import pytest

from sessions.models import User
from sessions.people import sharing


@pytest.fixture
def session(cast):
    return cast.session("member")


@pytest.fixture
def shares(session):
    return f"/sessions/{session.id}/shares"


@pytest.mark.parametrize(
    ("who", "refusal"),
    [
        ("member", None),
        ("manager", None),
        ("operator", None),
        ("teammate", 403),
        ("reviewer", 404),
        ("outsider", 404),
    ],
)
def test_who_may_share(cast, shares, who, refusal):
    cast.api("member")("PUT", f"{shares}/teammate", {"access": "control"})
    assert cast.api(who)("PUT", f"{shares}/ci", {"access": "watch"}).status_code == (refusal or 200)
    assert cast.api(who)("DELETE", f"{shares}/teammate").status_code == (refusal or 204)


@pytest.mark.parametrize(
    ("name", "status"), [("ci", 200), ("outsider", 404), ("nobody", 404), ("member", 422)]
)
def test_only_other_members_of_the_tenant_can_be_given_a_share(cast, shares, name, status):
    assert cast.api("member")("PUT", f"{shares}/{name}", {"access": "watch"}).status_code == status


def test_a_share_is_replaced_then_removed(cast, session, shares):
    owner, teammate = cast.api("member"), cast.api("teammate")
    owner("PUT", f"{shares}/teammate", {"access": "control"})
    assert User.objects.get(username="teammate").has_perm("control_session", session)
    owner("PUT", f"{shares}/teammate", {"access": "watch"})
    assert cast.last_event() == ("share_granted", "member", True)
    assert teammate.items(shares) == [{"username": "teammate", "access": "watch"}]
    owner("DELETE", f"{shares}/teammate")
    assert cast.last_event() == ("share_removed", "member", True)
    assert teammate("GET", shares).status_code == 404


def test_the_number_of_shares_is_limited(cast, shares, monkeypatch):
    monkeypatch.setattr(sharing, "MAX_SHARES", 1)
    grants = [("ci", "watch"), ("teammate", "watch"), ("ci", "control")]
    replies = [cast.api("member")("PUT", f"{shares}/{name}", {"access": level}) for name, level in grants]
    assert [reply.status_code for reply in replies] == [200, 429, 200]
